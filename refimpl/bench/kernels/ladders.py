"""Check every rung of the kernel ladders, then time it beside PyTorch and the floor that the memory's speed sets."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from refimpl import ops
from refimpl.bench.kernels.attention import BACK_ENDS, LARGEST_ERROR, time_sdpa
from refimpl.bench.kernels.products import SHAPES, expected_product, timing_weights
from refimpl.bench.tools.gpu import memory_rate, microseconds, torch_microseconds, torch_with_cuda
from refimpl.bench.tools.reports import output_folder, save
from refimpl.cache_spec import Heads
from refimpl.device import CpuDevice, Device, open_device
from refimpl.ops.formats.kv import FORMATS, GROUP
from refimpl.ops.types import BlockTable
from refimpl.paging.pool import Pool
from refimpl.support.display import note, table

# Qwen3.6-27B's sizes.
HEADS, LAYERS, CHUNK = Heads(24, 4, 256, scale=1 / 16), 16, 64
KEYS, QUERIES, STORED, CHUNKS = 4096, 512, 1024, 1024
HOPPER_RUNGS = ["rung10_warpgroups", "rung11_ping_pong"]  # no other card has their instruction
SLOW = 1000  # microseconds; beyond this the cache makes no difference, and one call is timed in place of many


@dataclass
class Task:
    """One op at one size. Its calls read different memory, or they would time the L2 cache."""

    title: str
    op: str
    calls: list[tuple]  # the arguments of each
    error: Callable[[Any], float]  # from what the first call gave: the worst error, as a share of the largest value
    tolerance: float
    bytes_moved: int  # by one call, at the least
    torch: float  # microseconds
    lowest_rung: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments for every call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ladders", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")
    add("--out", metavar="FOLDER", help="for the figures as JSON, and a plot")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    device, torch, folder = open_device("cuda"), torch_with_cuda(), output_folder(args.out, "kernels")
    rate = memory_rate(device)
    ladders = [_climb(device, TASKS[name](device), rate) for name in args.ladders]
    figures = {"card": device.description, "torch": torch.__version__, "memory_rate": rate, "ladders": ladders}
    save(folder, "kernels", figures)
    if args.json:
        print(json.dumps(figures))
        return
    print(f"{device.description}, PyTorch {torch.__version__}; its memory moves {rate / 1e12:.2f} TB/s")
    for ladder in ladders:
        times = [(rung["name"], f"{rung['error']:.0e}", rung["microseconds"]) for rung in ladder["rungs"]]
        times += [("PyTorch", "", ladder["torch"]), ("the memory's floor", "", ladder["floor"])]
        rows = [[name, error, f"{time:,.1f}", f"{time / ladder['torch']:,.2f}"] for name, error, time in times]
        print("\n" + table([ladder["title"], "error", "microseconds", "over PyTorch"], rows))


def _climb(device: Device, task: Task, rate: float) -> dict[str, Any]:
    from cuda_kernels.ops import LADDERS  # needs Numba's CUDA target, as other benchmarks do not
    from cuda_kernels.runtime import backend

    rungs = []
    for name, rung in list(LADDERS[task.op].items())[task.lowest_rung - 1 :]:
        if name in HOPPER_RUNGS and backend().capability != (9, 0):
            continue
        note(f"{task.title}: {name}")
        rung = partial(rung, **task.options)
        error = task.error(rung(*task.calls[0]))
        if not error <= task.tolerance:
            raise AssertionError(f"{task.op}, {name}, is off by {error:.1e}")
        rungs.append({"name": name, "error": error, "microseconds": _time(device, task, rung)})
    return {"title": task.title, "rungs": rungs, "torch": task.torch, "floor": 1e6 * task.bytes_moved / rate}


def _time(device: Device, task: Task, rung: Callable[..., Any]) -> float:
    once = microseconds(device.replayable(lambda: rung(*task.calls[0])))
    if once > SLOW:
        return once
    return microseconds(device.replayable(lambda: [rung(*call) for call in task.calls])) / len(task.calls)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _relative_error(device: Device, expected: np.ndarray, actual: Any) -> float:
    return float(np.abs(device.download(actual) - expected).max() / np.abs(expected).max())


def _attention(device: Device, tokens: int) -> Task:
    import torch

    chunks, (k, v) = KEYS // CHUNK, _normal(2, KEYS, HEADS.kv_heads, HEADS.size)
    q, positions = 2 * _normal(tokens, HEADS.query_heads, HEADS.size), np.arange(KEYS - tokens, KEYS, dtype=np.int32)
    blocks = np.random.default_rng(0).permutation(chunks).astype(np.int32)
    starts = np.arange(0, KEYS, CHUNK, dtype=np.int32)
    on_host = Pool(CpuDevice(), chunks, 1, HEADS, CHUNK, FORMATS["f16"])
    for rows, x in [(on_host.keys[0], k), (on_host.values[0], v)]:
        ops.set_rows(rows, x, (blocks[:, None] * CHUNK + np.arange(CHUNK)).ravel())
    expected = ops.attend(q, on_host.keys[0], on_host.values[0], BlockTable(blocks, starts), positions, HEADS.scale)

    our_q, others = device.upload(q), (BlockTable(*map(device.upload, (blocks, starts))), device.upload(positions))
    pools = [Pool(device, chunks, 1, HEADS, CHUNK, FORMATS["f16"]) for _ in range(LAYERS)]
    for pool in pools:
        device.write(pool.memory, on_host.memory)

    layers = [torch.from_numpy(x).cuda().half().transpose(0, 1).repeat(LAYERS, 1, 1, 1) for x in (k, v)]
    times = [time_sdpa(back_end, torch.from_numpy(q).cuda(), *layers) for back_end in BACK_ENDS.values()]
    return Task(
        title=f"attention, {tokens} {'query' if tokens == 1 else 'queries'} over {KEYS:,} keys in f16",
        op="attend",
        calls=[(our_q, pool.keys[0], pool.values[0], *others, HEADS.scale) for pool in pools],
        error=partial(_relative_error, device, expected),
        tolerance=LARGEST_ERROR,
        bytes_moved=on_host.memory.nbytes + 2 * q.nbytes,
        torch=min(time for time in times if time is not None),
        lowest_rung=1 if tokens == 1 else 5,  # the lower ones would take minutes
    )


def _set_rows(device: Device) -> Task:
    import torch

    x, slots = _normal(STORED, HEADS.kv_heads, HEADS.size), np.random.default_rng(0).permutation(KEYS)[:STORED]
    expected, *pools = (
        Pool(place, KEYS // CHUNK, 1, HEADS, CHUNK, FORMATS["q8_0"], keys_only=True)
        for place in [CpuDevice(), *[device] * LAYERS]
    )
    ops.set_rows(expected.keys[0], x, slots)
    our_slots = device.upload(slots.astype(np.int32))

    def wrong_bytes(_: None) -> float:
        written = device.download(pools[0].memory)
        pools[0].memory.fill(0)  # so that the next rung cannot pass on this one's work
        return float(np.mean(written != expected.memory))

    groups = torch.from_numpy(x).cuda().view(STORED, -1, GROUP).repeat(LAYERS, 1, 1, 1)
    codes = torch.zeros(KEYS, *groups.shape[2:], dtype=torch.int8, device="cuda")
    scales, their_slots = codes[..., :1].half(), torch.from_numpy(slots).cuda()

    def in_torch() -> None:
        for layer in groups:
            scale = layer.abs().amax(dim=-1, keepdim=True) / 127
            codes.index_copy_(0, their_slots, (layer / scale).round().to(torch.int8))
            scales.index_copy_(0, their_slots, scale.half())

    calls = [(pool.keys[0], device.upload(x), our_slots) for pool in pools]
    moved, peer = x.nbytes + expected.memory.nbytes * STORED // KEYS, torch_microseconds(in_torch) / LAYERS
    title = f"set_rows, {STORED:,} tokens to q8_0"
    return Task(title, "set_rows", calls, wrong_bytes, 0, moved, peer, options={"trusted": True})


def _qk_scores(device: Device) -> Task:
    import torch
    from torch.nn.functional import normalize

    query = _normal(LAYERS, HEADS.query_heads, HEADS.size)
    summaries = _normal(CHUNKS, LAYERS, HEADS.kv_heads, HEADS.size)
    our_query, copies = device.upload(query), [device.upload(summaries) for _ in range(4)]
    their_query = torch.from_numpy(query).cuda().view(LAYERS, HEADS.kv_heads, -1, HEADS.size)
    their_copies = [torch.from_numpy(summaries).cuda() for _ in copies]

    def in_torch() -> None:
        for copy in their_copies:
            cosines = torch.einsum("lghd,nlgd->nlgh", normalize(their_query, dim=-1), normalize(copy, dim=-1))
            cosines.amax(dim=(2, 3)).mean(dim=1)

    calls = [(our_query, copy) for copy in copies]
    error, peer = partial(_relative_error, device, ops.qk_scores(query, summaries)), torch_microseconds(in_torch)
    return Task(f"qk_scores, {CHUNKS:,} chunks", "qk_scores", calls, error, 1e-5, summaries.nbytes, peer / len(copies))


def _linear(device: Device) -> Task:
    import torch

    (outputs, inputs), x = SHAPES[0], _normal(1, SHAPES[0][1])
    (distinct, copies), our_x = timing_weights(device, "q4_k", SHAPES[0]), device.upload(x)
    their_x = torch.from_numpy(x).cuda().bfloat16()
    their_copies = [torch.randn(outputs, inputs, dtype=torch.bfloat16, device="cuda") for _ in copies]
    return Task(
        title=f"one token by {outputs:,} x {inputs:,} in Q4_K",
        op="linear",
        calls=[(our_x, weight) for weight in copies],
        error=partial(_relative_error, device, expected_product(x, distinct, outputs)),
        tolerance=1e-4,
        bytes_moved=copies[0].nbytes,
        torch=torch_microseconds(lambda: [their_x @ weight.T for weight in their_copies]) / len(copies),  # unquantised
    )


TASKS: dict[str, Callable[[Device], Task]] = {
    "decode": partial(_attention, tokens=1),
    "prefill": partial(_attention, tokens=QUERIES),
    "set_rows": _set_rows,
    "qk_scores": _qk_scores,
    "linear": _linear,
}
