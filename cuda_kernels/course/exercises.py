"""The checks of the kernel lessons. Each runs the learner's kernel in the simulator, under the watcher.

Outputs start as NaN and inputs are random, so only a kernel that does the work can pass.
"""

from typing import Any

import numpy as np

from cuda_kernels.course.watcher import Traffic, watching
from cuda_kernels.dialect import LOWEST, Kernel
from cuda_kernels.runtime import launch
from refimpl.conformance import answers
from refimpl.conformance.cases import attention_case, qk_case, set_rows_case
from refimpl.course.verdicts import exercise, require

SIZE = 32  # of a head, and the threads in a thread block


def _run(kernel: Kernel, grid: tuple[int, ...], *arguments: Any) -> Traffic:
    require(hasattr(kernel, "py_func"), "a kernel needs @cuda.jit above it.")
    with watching() as traffic:
        launch(kernel, grid, SIZE, *arguments)
    works = any(access.array not in ("blocks", "starts") for access in traffic.accesses)  # a skeleton reads those
    require(works, "the kernel does nothing with the data. Fill the gap.")
    return traffic


def _compare(name: str, given: np.ndarray, right: np.ndarray, hint: str, tolerance: float = 1e-4) -> None:
    if len(wrong := np.argwhere(~(np.abs(given - right) <= tolerance))):
        place = tuple(wrong[0].tolist())
        raise AssertionError(f"{name}{list(place)} is {given[place]:.5g}, and should be {right[place]:.5g}. {hint}")


def _unwritten(*shape: int) -> np.ndarray:
    return np.full(shape, np.nan, np.float32)


@exercise
def check_set_rows_kernel(kernel: Kernel) -> None:
    for slots, chunk, hint in [
        ([9, 2, 23], 4, "Which block and row is a slot?"),
        ([9, 2, 17], 3, "Chunks are of 3 here."),
        ([0, -1, 14, 24], 4, "Skip a slot outside the pool."),
    ]:
        pool, x, at = set_rows_case(slots, shape=(6, 2, chunk, SIZE)).inputs.values()
        inside = (at >= 0) & (at < len(pool) * chunk)
        right = answers.set_rows(pool, x[inside], at[inside])
        traffic = _run(kernel, x.shape[:2], pool, x, at)
        _compare("pool", pool, right, hint, tolerance=0)
        most = traffic.longest_chain("pool")
        require(
            most == 1, f"the bytes are right, but a thread touches the pool {most} times. One element each will do."
        )
    print(traffic)


@exercise
def check_cosines_kernel(kernel: Kernel) -> None:
    for seed in range(2):
        case = qk_case(chunks=3, layers=1, kv_heads=1, group=1, size=SIZE, seed=seed)
        query, summaries, out = case.inputs["query"].ravel(), case.inputs["summaries"][:, 0, 0], _unwritten(3)
        traffic = _run(kernel, (3,), query, summaries, out)
        _compare("out", out, case.expected(), "A cosine is sum(q k) / sqrt(sum(q q) * sum(k k)), over all 32.")
        most = traffic.longest_chain("summaries")
        require(most == 1, f"the answer is right, but a thread reads the summary {most} times. Once will do.")
    print(traffic)


@exercise
def check_attention_kernel(kernel: Kernel) -> None:
    cases: list[tuple[dict[str, Any], str]] = [
        ({}, "Scale the scores, use `block` and `kv_head`, shrink the sums, and stop at the query's position."),
        ({"hidden": "nan"}, "A hidden slot was read, and it held NaN."),
        ({"scores": "negative", "hidden": "zeros"}, "All scores are near -110 here. Where does your maximum start?"),
        ({"scores": "huge"}, "All scores are near 110 here. Subtract the maximum."),
    ]
    for seed, (options, hint) in enumerate(cases):
        sizes: dict[str, Any] = {"chunks": (0, 4, 5), "chunk": 4, "unwritten": 2, "kv_heads": 2, "group": 2}
        case = attention_case(**sizes, size=SIZE, placement=seed, seed=seed, **options)
        q, keys, values, blocks, starts, positions, scale, _ = case.inputs.values()
        out = _unwritten(4, SIZE)
        traffic = _run(kernel, (4,), q[0], keys, values, blocks, starts, int(positions[0]), scale, out)
        _compare("out", out, case.expected()[0], hint)
        for array in ("keys", "values"):
            reads, needed = traffic.reads(array), 4 * 10 * SIZE
            require(reads <= needed, f"it is right, but makes {reads:,} reads of {array}, and {needed:,} will do.")
    print(traffic)


@exercise
def check_combine_kernel(kernel: Kernel) -> None:
    for offset, hint in [
        (0, "Weigh each split by its share of the mass."),
        (-500, "The log masses are near -500 here."),
    ]:
        rng = np.random.default_rng(-offset)
        scores, values = offset + 2 * rng.standard_normal((2, 3, 4)), rng.standard_normal((2, 3, 4, SIZE))
        weights = np.exp(scores)  # of 2 heads, 3 splits and 4 keys; float64 has the range for it
        weights[1, 0] = 0  # a split that saw no key
        mass = weights.sum(axis=2)
        mixed = np.einsum("hsk,hskd->hsd", weights, values) / np.where(mass, mass, 1)[..., None]
        log_mass, out = np.log(mass, np.full(mass.shape, float(LOWEST)), where=mass > 0), _unwritten(2, SIZE)
        traffic = _run(kernel, (2,), mixed.astype(np.float32), log_mass.astype(np.float32), out)
        _compare("out", out, np.einsum("hsk,hskd->hd", weights, values) / mass.sum(axis=1)[:, None], hint)
    print(traffic)
