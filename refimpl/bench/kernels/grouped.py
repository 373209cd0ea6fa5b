"""Check and time one layer of quantised experts, beside PyTorch's grouped product on the same weights in bfloat16."""

import argparse
import json
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.bench.tools.gpu import memory_rate, microseconds, torch_microseconds, torch_with_cuda
from refimpl.device import Device, open_device
from refimpl.ops.formats.weights import WEIGHT_FORMATS
from refimpl.support.display import table
from refimpl.support.errors import KVFlashError, whole_number

EXPERTS, TOP_K, WIDTH, INNER = 256, 8, 2048, 512  # Qwen3.6-35B-A3B's
CALLS = 8  # each with choices of its own, or a few tokens would time the L2 cache
LARGEST_DIFFERENCE = 2e-2  # nearly all of it is PyTorch's rounding to bfloat16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=WEIGHT_FORMATS, default="q4_k", metavar="NAME", help="default: %(default)s")
    add("--tokens", type=int, nargs="+", default=[1, 16, 1024], metavar="N", help="default: %(default)s")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    counts = [whole_number("--tokens", count, least=1) for count in args.tokens]
    device, torch = open_device("cuda"), torch_with_cuda()
    if not hasattr(torch.nn.functional, "grouped_mm"):
        raise KVFlashError(f"PyTorch {torch.__version__} has no grouped product; install 2.10 or later")
    ours, theirs = [], []
    for seed, (outputs, inputs) in enumerate([(INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)]):
        rows = device.random_quantised(args.format, (EXPERTS * outputs, inputs), inputs**-0.5, seed)
        widened = device.ops.embed(rows, device.upload(np.arange(len(rows), dtype=np.int32)))
        ours.append(replace(rows, shape=(EXPERTS, outputs, inputs)))
        theirs.append(torch.from_dlpack(widened).bfloat16().view(EXPERTS, outputs, inputs))
    joined, rate = [torch.cat(theirs[:2], dim=1), theirs[2]], memory_rate(device)
    timings = [_measure(device, ours, joined, tokens, rate) for tokens in counts]
    if args.json:
        print(json.dumps({"card": device.description, "torch": torch.__version__, "timings": timings}))
        return
    cells = [
        [f"{each['tokens']:,}", f"{each['difference']:.0e}", *(f"{each[k]:,.1f}" for k in ("ours", "torch", "floor"))]
        for each in timings
    ]
    print(f"{device.description}, PyTorch {torch.__version__}: microseconds a layer, {args.format}, uniform routing")
    print(table(["tokens", "difference", "kvflash", "PyTorch", "the memory's floor"], cells))


def _measure(device: Device, stacks: list, joined: list, tokens: int, rate: float) -> dict[str, Any]:
    import torch

    rng = np.random.default_rng(0)
    x, shares = rng.standard_normal((tokens, WIDTH), np.float32), rng.random((tokens, TOP_K), np.float32)
    choices = np.argsort(rng.random((CALLS, tokens, EXPERTS)))[..., :TOP_K].astype(np.int32)

    our_x, our_shares, our_choices = map(device.upload, (x, shares, choices))
    mix = partial(device.ops.mix_experts, activation="silu")
    ours = device.replayable(lambda: [mix(our_x, chosen, our_shares, *stacks) for chosen in our_choices])
    their_x, their_shares = (torch.from_numpy(each).cuda().bfloat16() for each in (x, shares))
    sortings = [[torch.from_numpy(each).cuda() for each in sort_picks(chosen)] for chosen in choices]

    def theirs() -> list[Any]:
        return [mix_in_torch(their_x, their_shares, *joined, *sorting) for sorting in sortings]

    expected = theirs()[-1].float().cpu().numpy()
    difference = float(np.linalg.norm(device.download(ours()[-1]) - expected) / np.linalg.norm(expected))
    if not difference <= LARGEST_DIFFERENCE:
        raise AssertionError(f"the experts of {tokens} tokens differ from PyTorch's by {difference:.1e}")
    read = np.mean([len(np.unique(chosen)) for chosen in choices]) * sum(stack.nbytes for stack in stacks) / EXPERTS
    times = {"ours": microseconds(ours) / CALLS, "torch": torch_microseconds(theirs) / CALLS}
    return {"tokens": tokens, "difference": difference, **times, "floor": 1e6 * float(read) / rate}


def sort_picks(chosen: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each sorted pick's token, each pick's place in that order, and each expert's end. None of it is timed."""
    order = np.argsort(chosen.ravel(), kind="stable")
    ends = np.bincount(chosen.ravel(), minlength=EXPERTS).cumsum().astype(np.int32)
    return order // chosen.shape[1], np.argsort(order), ends


def mix_in_torch(x: Any, shares: Any, gate_and_up: Any, down: Any, tokens: Any, places: Any, ends: Any) -> Any:
    from torch.nn.functional import grouped_mm, silu

    gates, up = grouped_mm(x[tokens], gate_and_up.mT, offs=ends).chunk(2, dim=-1)
    outputs = grouped_mm(silu(gates) * up, down.mT, offs=ends)[places]
    return (shares[:, None] @ outputs.view(*shares.shape, -1))[:, 0]
