"""Check and time a GPU's products with quantised weights, beside the floor that its memory or its tensor cores set."""

import argparse
import json
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from refimpl.bench.tools.gpu import arithmetic_rate, memory_rate, microseconds
from refimpl.device import Device, open_device
from refimpl.ops.formats.weights import WEIGHT_FORMATS, QuantisedMatrix, random_matrix
from refimpl.support.display import note, table
from refimpl.support.errors import whole_number

SHAPES = [(17408, 5120), (5120, 17408)]  # [out, in] of Qwen3.6-27B's MLP
COPIES = 6  # of each matrix, or the L2 cache would be timed
DISTINCT_ROWS = 512  # the others repeat these, so that NumPy has little to check
LARGEST_ERROR = 5e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, tuned = parser.add_argument, ["q4_k", "q5_k", "q6_k", "q8_0"]
    add("--formats", nargs="+", choices=WEIGHT_FORMATS, default=tuned, metavar="NAME", help="default: %(default)s")
    add("--tokens", type=int, nargs="+", default=[1, 16, 512], metavar="N", help="default: %(default)s")
    add("--exact", action="store_true", help="round neither activations nor weights")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    counts, device = [whole_number("--tokens", count, least=1) for count in args.tokens], open_device("cuda")
    memory, arithmetic, products = memory_rate(device), arithmetic_rate(device), []
    for format, shape in product(args.formats, SHAPES):
        note(f"{format}, {shape[0]} x {shape[1]}")
        distinct, copies = timing_weights(device, format, shape, args.exact)
        for tokens in counts:
            floor = 1e6 * max(copies[0].nbytes / memory, 2 * tokens * shape[0] * shape[1] / arithmetic)
            case = {"format": format, "shape": shape, "tokens": tokens, "floor": floor}
            products.append(case | _measure(device, distinct, copies, tokens))
    figures = {"card": device.description, "memory_rate": memory, "arithmetic_rate": arithmetic, "products": products}
    print(json.dumps(figures) if args.json else _report(figures))


def timing_weights(
    device: Device, format: str, shape: tuple[int, int], unrounded: bool = False
) -> tuple[np.ndarray, list]:
    """A random matrix's distinct rows in float32, and copies of the whole on the device."""
    rows = replace(random_matrix(format, (DISTINCT_ROWS, shape[1]), shape[1] ** -0.5, seed=0), unrounded=unrounded)
    whole: QuantisedMatrix = rows[np.arange(shape[0]) % DISTINCT_ROWS]
    return rows.dequantise(), [device.upload_quantised(whole) for _ in range(COPIES)]


def expected_product(x: np.ndarray, distinct: np.ndarray, outputs: int) -> np.ndarray:
    return (x.astype(np.float64) @ distinct.T)[:, np.arange(outputs) % DISTINCT_ROWS]


def _measure(device: Device, distinct: np.ndarray, copies: list, tokens: int) -> dict[str, float]:
    x = np.random.default_rng(0).standard_normal((tokens, distinct.shape[1]), np.float32)
    our_x, expected = device.upload(x), expected_product(x, distinct, len(copies[0]))
    replay = device.replayable(lambda: [device.ops.linear(our_x, weight) for weight in copies])
    error = float(np.linalg.norm(device.download(replay()[-1]) - expected) / np.linalg.norm(expected))
    if not error <= LARGEST_ERROR:
        raise AssertionError(f"the product of {tokens} tokens and {copies[0].dtype} weights is off by {error:.1e}")
    return {"error": error, "microseconds": microseconds(replay) / COPIES}


def _report(figures: dict[str, Any]) -> str:
    rows = [
        [each["format"], "{} x {}".format(*each["shape"]), str(each["tokens"]), f"{each['error']:.1e}"]
        + [f"{each[time]:,.1f}" for time in ("microseconds", "floor")]
        for each in figures["products"]
    ]
    rates = f"{figures['memory_rate'] / 1e12:.2f} TB/s, {figures['arithmetic_rate'] / 1e12:.0f} TFLOP/s in 16 bits"
    header = ["", "out x in", "tokens", "relative error", "microseconds", "floor"]
    return f"{figures['card']}: {rates}\n{table(header, rows)}"
