"""Time paged attention on the GPU, beside each back end of PyTorch's scaled_dot_product_attention (SDPA)."""

import argparse
import json
import warnings
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from refimpl.bench.tools.gpu import microseconds, torch_microseconds, torch_with_cuda
from refimpl.cache_spec import Heads
from refimpl.device import Device, open_device
from refimpl.ops.formats.kv import FORMATS, kv_format
from refimpl.paging.pool import DeviceTable, Pool
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number

CHUNK = 64
BACK_ENDS = {"flash": "FLASH_ATTENTION", "cuDNN": "CUDNN_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "math": "MATH"}
BYTES_PER_ROUND = 256 << 20  # a round reads several layers, or it would time the L2 cache and not the memory
LARGEST_ERROR = 2e-3  # of the largest output; float16 has 11 bits


@dataclass
class Timing:
    heads: str
    keys: int
    error: float
    ours: float  # microseconds for one layer
    sdpa: dict[str, float | None]  # None: that back end refuses the shape
    ratio: float  # ours over the fastest of them


def add_arguments(parser: argparse.ArgumentParser) -> None:
    heads_help = "query heads, KV heads and head size (default: 24/4/256 48/8/128)"
    parser.add_argument("--heads", nargs="+", default=["24/4/256", "48/8/128"], metavar="H/G/D", help=heads_help)
    parser.add_argument("--keys", nargs="+", type=int, default=[4096, 16384, 262144], help="default: %(default)s")
    parser.add_argument("--queries", type=int, default=1, help="tokens in the batch; 1, the default, is decoding")
    parser.add_argument("--kv", default="f16", help="our format; SDPA always reads f16 (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    geometries = [_parse_heads(text) for text in args.heads]
    for heads in geometries:
        kv_format(args.kv).row_bytes(heads.size)
    for keys in args.keys:
        whole_number("--keys", keys, least=whole_number("--queries", args.queries, least=1))
    device = open_device("cuda")
    torch = torch_with_cuda()

    timings = []
    for heads in geometries:
        for keys in args.keys:
            note(f"{_spell(heads)}, {keys:,} keys")
            try:
                timings.append(measure(device, heads, keys, args.queries, args.kv))
            except (MemoryError, torch.OutOfMemoryError) as error:
                raise KVFlashError(f"{keys:,} keys do not fit on the {device.description}; lower --keys") from error

    if args.json:
        setting = {"card": device.description, "torch": torch.__version__, "kv": args.kv, "queries": args.queries}
        print(json.dumps({**setting, "timings": [asdict(timing) for timing in timings]}))
        return
    print(
        f"{device.description}, PyTorch {torch.__version__}: microseconds a layer, {args.kv}, batch of {args.queries}"
    )
    print(table(["heads", "keys", "error", "kvflash", *BACK_ENDS, "over the fastest"], list(map(_row, timings))))


def _row(timing: Timing) -> list[str]:
    times = ["-" if time is None else f"{time:,.1f}" for time in [timing.ours, *timing.sdpa.values()]]
    return [timing.heads, f"{timing.keys:,}", f"{timing.error:.0e}", *times, f"{timing.ratio:.3f}"]


def _parse_heads(text: str) -> Heads:
    numbers = [int(part) if part.isdecimal() else 0 for part in text.split("/")]
    if len(numbers) != 3 or 0 in numbers or numbers[0] % numbers[1]:
        raise KVFlashError(f"--heads takes query heads/KV heads/size, such as 24/4/256, not {text!r}")
    query_heads, kv_heads, size = numbers
    return Heads(query_heads, kv_heads, size, scale=size**-0.5)


def _spell(heads: Heads) -> str:
    return f"{heads.query_heads}/{heads.kv_heads}/{heads.size}"


def measure(device: Device, heads: Heads, keys: int, queries: int, kv: str) -> Timing:
    """Ours reads chunks scattered over a pool, under a causal mask. SDPA reads contiguous rows with no mask."""
    import cupy
    import torch

    layers = min(max(BYTES_PER_ROUND // (4 * keys * heads.kv_heads * heads.size), 2), 16)
    q = torch.randn(queries, heads.query_heads, heads.size, device="cuda")
    k, v = torch.randn(2, layers, heads.kv_heads, keys, heads.size, device="cuda", dtype=torch.float16)

    blocks = np.random.default_rng(0).permutation(-(-keys // CHUNK)).astype(np.int32)
    pool = Pool(device, len(blocks), layers, heads, CHUNK, FORMATS[kv])
    listing = DeviceTable(device, len(blocks), CHUNK)
    listing.show(dict(enumerate(blocks.tolist())))
    slots = device.upload((blocks[:, None] * CHUNK + np.arange(CHUNK, dtype=np.int32)).ravel()[:keys])
    for rows, x in zip([*pool.keys, *pool.values], [*k, *v], strict=True):
        device.ops.set_rows(rows, cupy.from_dlpack(x.float()).swapaxes(0, 1), slots)

    our_q, positions = cupy.from_dlpack(q), device.upload(np.arange(keys - queries, keys, dtype=np.int32))
    ours = device.replayable(
        lambda: [
            device.ops.attend(our_q, layer_keys, layer_values, listing.table, positions, heads.scale)
            for layer_keys, layer_values in zip(pool.keys, pool.values, strict=True)
        ]
    )
    stored = [device.ops.get_rows(rows[-1], listing.table.blocks)[:keys] for rows in (pool.keys, pool.values)]
    error = _error(*map(torch.from_dlpack, [ours()[-1], our_q, *stored]))
    if not error <= LARGEST_ERROR:
        raise AssertionError(f"attention at {_spell(heads)} over {keys:,} keys is off by {error:.1e}")

    our_time = microseconds(ours) / layers
    sdpa = {name: time_sdpa(back_end, q, k, v) for name, back_end in BACK_ENDS.items()}
    fastest = min(time for time in sdpa.values() if time is not None)
    return Timing(_spell(heads), keys, error, our_time, sdpa, our_time / fastest)


def _error(out: Any, q: Any, k: Any, v: Any) -> float:
    """Against dense attention in float64. out and q [T, H, D], k and v [S, G, D]."""
    import torch

    (queries, _, size), (keys, kv_heads, _) = q.shape, k.shape
    scores = torch.einsum("tghd,sgd->ghts", q.double().view(queries, kv_heads, -1, size), k.double()) * size**-0.5
    future = torch.ones(queries, keys, dtype=torch.bool, device="cuda").triu(keys - queries + 1)
    weights = scores.masked_fill(future, -torch.inf).softmax(dim=-1)
    expected = torch.einsum("ghts,sgd->tghd", weights, v.double()).reshape(q.shape)
    return float((out - expected).abs().max() / expected.abs().max())


def time_sdpa(back_end: str, q: Any, k: Any, v: Any) -> float | None:
    """q [T, H, D], k and v [layers, G, S, D]. The faster of two ways to say that heads share their keys."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(query: Any) -> None:
        for layer_k, layer_v in zip(k[:, None], v[:, None], strict=True):
            torch.nn.functional.scaled_dot_product_attention(query, layer_k, layer_v, enable_gqa=query is by_head)

    by_head = q.half().transpose(0, 1).contiguous()[None]
    by_kv_head = by_head.view(1, k.shape[1], -1, q.shape[-1])  # a KV head's queries as the rows of one head
    times = []
    for query in [by_head, by_kv_head]:
        with sdpa_kernel(getattr(SDPBackend, back_end)), warnings.catch_warnings(action="ignore"):
            try:
                attend(query)
            except RuntimeError:  # it has no kernel for this shape, or no memory
                continue
            times.append(torch_microseconds(partial(attend, query)) / len(k))
    return min(times, default=None)
