"""The checks of kernel lessons 3 to 7. Where an answer is wrong, each works out from the watcher's log why."""

from collections import Counter
from typing import Any

import numpy as np

from cuda_kernels.dialect import LOWEST, WARP, Kernel
from refimpl.conformance import answers
from refimpl.conformance.cases import attention_case, narrow, qk_case, set_rows_case
from refimpl.course.grading.kernel_attention_hints import (
    attention_hint,
    check_everything_is_read,
    check_nothing_else_is_read,
)
from refimpl.course.grading.kernel_checks import Trial, close, kernel_exercise, unwritten
from refimpl.course.grading.verdicts import require
from refimpl.course.watching.kernel_traffic import SHARED, Traffic, quoted

SIZE = 32  # of a head, and the threads in a thread block
# Three sums of 32 as trees: thread 0 touches 6 cells of each, and a number is handed on 5 times, or 6 with a broadcast.
# A serial sum takes 31 or more of one or the other. These leave room for trees of other shapes.
MOST_CELLS, MOST_HANDOVERS = 27, 20


@kernel_exercise
def check_set_rows_kernel(kernel: Kernel, trial: Trial) -> None:
    for slots, shape, hint in [
        ([9, 2, 23], (6, 2, 4, SIZE), "A slot lies in block slot // chunk, at row slot % chunk."),
        ([9, 2, 17], (6, 2, 3, SIZE), "Chunks are of 3 here, so take `chunk` from the pool's shape."),
        ([0, -1, -2, 27, 28, 33], (7, 1, 4, 8), "Store slots from 0 up to blocks * chunk - 1, and skip any other."),
    ]:
        (blocks, _, chunk, size), (pool, x, at) = shape, set_rows_case(slots, shape).inputs.values()
        inside = (at >= 0) & (at < blocks * chunk)
        right = answers.set_rows(pool, x[inside], at[inside])
        traffic = trial.launch(kernel, x.shape[:2], size, pool, x, at)
        trial.compare("pool", pool, right, hint, tolerance=0)
        most = traffic.most_cells("pool")
        require(most == 1, f"the bytes are right, but a thread touches {most} elements of the pool. One each will do.")


@kernel_exercise
def check_cosines_kernel(kernel: Kernel, trial: Trial) -> None:
    for seed, chunks in enumerate([3, 2]):
        case = qk_case(chunks=chunks, layers=1, kv_heads=1, group=1, size=SIZE, seed=seed)
        query, summaries = case.inputs["query"].ravel(), case.inputs["summaries"][:, 0, 0].copy()
        traffic = trial.launch(kernel, chunks, SIZE, query, summaries, out := unwritten(chunks))
        trial.compare("out", out, case.expected(), _cosine_hint(query, summaries, out))
        for array in ("query", "summaries"):
            most = traffic.most_cells(array)
            require(most == 1, f"it is right, but one thread reads {most} elements of `{array}`. Each should read one.")
        require(traffic.reads(SHARED), "it is right, and rung 2 does it so. But here, add up in shared memory.")
        serial = "it is right, but the sum is serial: {}. Add up as a tree, which takes 5 rounds."
        most, handovers = traffic.most_cells(SHARED), _handovers(traffic)
        require(most <= MOST_CELLS, serial.format(f"one thread goes through {most} cells while the others wait"))
        require(handovers <= MOST_HANDOVERS, serial.format("the threads add to it one after another"))


def _cosine_hint(query: np.ndarray, summaries: np.ndarray, out: np.ndarray) -> str:
    terms = np.stack(np.broadcast_arrays(query * summaries, query**2, summaries**2))  # [3, chunks, 32]
    (qk, qq, kk), (even_qk, even_qq, even_kk) = terms.sum(axis=2), terms[..., ::2].sum(axis=2)
    first_qk, first_qq, first_kk = terms[..., 0]
    mistakes = {
        "That is the dot product. Divide it by the two lengths.": qk,
        "A length is the square root of a sum of squares.": qk / (qq * kk),
        "Divide by both lengths: mind the brackets.": qk / np.sqrt(qq) * np.sqrt(kk),
        "Only the first sum is added up. Each round must add all three.": qk / np.sqrt(first_qq * first_kk),
        "The last round is missing: the halves are 16, 8, 4, 2 and 1.": even_qk / np.sqrt(even_qq * even_kk),
        "That is one dimension alone. Add up all 32 first.": first_qk / np.sqrt(first_qq * first_kk),
    }
    usual = "A cosine is sum(q * k) / sqrt(sum(q * q) * sum(k * k)), each sum over all 32 dimensions."
    return next((hint for hint, result in mistakes.items() if close(out, result).all()), usual)


def _handovers(traffic: Traffic) -> int:
    """The longest relay in shared memory: how often a number passes from one thread to another on its way."""
    depth: Counter[tuple] = Counter()  # of what each thread knows
    written = {}
    for access in traffic.to(SHARED):
        thread, cell = (access.block, access.thread), (access.block, access.cell)
        if access.writes:
            written[cell] = thread, depth[thread]
        elif cell in written and written[cell][0] != thread:
            depth[thread] = max(depth[thread], written[cell][1] + 1)
    return max(depth.values(), default=0)


@kernel_exercise
def check_attention_kernel(kernel: Kernel, trial: Trial) -> None:
    far_apart = "The scores lie hundreds apart here. Only the highest so far is safe to subtract: max(top, score)."
    cases: list[tuple[dict[str, Any], str]] = [
        ({"chunks": (0, 4, 5), "kv_heads": 2, "group": 2}, ""),
        ({"chunks": (0, 7), "unwritten": 1, "sharpness": 2}, "`position` and `scale` differ here. Use those given."),
        ({"scores": "huge"}, "All scores are near 110 here, and exp(110) is beyond float32. Subtract `top` first."),
        (
            {"scores": "negative", "hidden": "nan"},
            "All scores are near -110 here, and exp(-110) is 0 in float32. Start `top` at LOWEST, not at 0.",
        ),
        ({"sharpness": 256, "seed": 0}, far_apart),
        ({"sharpness": -256, "seed": 0}, far_apart),  # the same scores, in the opposite order
    ]
    for seed, (options, hint) in enumerate(cases):
        sizes: dict[str, Any] = {"chunks": (0, 5), "unwritten": 2, "kv_heads": 1, "group": 1, "seed": seed} | options
        case = attention_case(**sizes, chunk=4, size=SIZE, placement=seed)
        q, keys, values, blocks, starts, positions, scale, _ = case.inputs.values()
        arguments, out = (q[0], keys, values, blocks, starts, int(positions[0]), scale), unwritten(*q[0].shape)
        try:
            traffic = trial.launch(kernel, len(out), SIZE, *arguments, out, given=("blocks", "starts"))
        finally:  # a stray read explains an error that follows it better than the error does
            check_nothing_else_is_read(trial.traffic, case)
        check_everything_is_read(traffic, case)
        if not close(out, case.expected()[0]).all():
            hint = hint or attention_hint(traffic, case, out)
            require(traffic.writes("out"), f"`total` ends as 0 or NaN, so nothing is written. {hint}")
        trial.compare("out", out, case.expected()[0], hint)
        loads, needed = traffic.loads("keys"), out.size * (4 * len(blocks) - sizes["unwritten"])
        require(
            loads <= needed,
            f"it is right, but makes {loads:,} reads of keys, and {needed:,} will do. Let only thread r score row r.",
        )


@kernel_exercise
def check_combine_kernel(kernel: Kernel, trial: Trial) -> None:
    for offset, hint in [
        (0, "A split's weight is exp(log_mass - top). Sum the weighted answers, and divide by the weights' sum."),
        (500, "The log masses are near 500 here, and exp(500) is beyond float32. Subtract the highest first."),
        (-500, "The log masses are near -500 here, and exp(-500) is 0 in float32. Subtract the highest first."),
    ]:
        rng = np.random.default_rng(abs(offset))
        scores, values = offset + 2 * rng.standard_normal((2, 3, 4)), rng.standard_normal((2, 3, 4, SIZE))
        weights = np.exp(scores)  # of 2 heads, 3 splits and 4 keys; float64 has the range for it
        weights[1, 0] = 0  # a split that saw no key
        mass = weights.sum(axis=2)
        mixed = np.einsum("hsk,hskd->hsd", weights, values) / np.where(mass, mass, 1)[..., None]
        log_mass, out = np.log(mass, np.full(mass.shape, float(LOWEST)), where=mass > 0), unwritten(2, SIZE)
        trial.launch(kernel, 2, SIZE, mixed.astype(np.float32), log_mass.astype(np.float32), out)
        logs, answers_ = log_mass[0], mixed[0]
        mistakes = {
            "That is the plain mean. Weigh each split by its share of the mass.": answers_.mean(axis=0),
            "A weight is the mass, not its logarithm. Use math.exp.": logs @ answers_ / logs.sum(),
            "Divide by the sum of the weights.": np.exp(logs - logs.max()) @ answers_,
        }
        hint = next((words for words, result in mistakes.items() if close(out[0], result).all()), hint)
        trial.compare("out", out, np.einsum("hsk,hskd->hd", weights, values) / mass.sum(axis=1)[:, None], hint)

    log_mass = np.array([[1000, 0, 1, -500], [-500, 0, 1, 1000], [0, 1000, 1, 2]], np.float32)
    mixed, out = np.random.default_rng(0).standard_normal((3, 4, SIZE), np.float32), unwritten(3, SIZE)
    trial.launch(kernel, 3, SIZE, mixed, log_mass, out)
    hint = "There are 4 splits here, and their log masses lie 1,000 apart. Subtract the highest of them all."
    trial.compare("out", out, mixed[range(3), log_mass.argmax(axis=1)], hint)


@kernel_exercise
def check_scores_kernel(kernel: Kernel, trial: Trial) -> None:
    trial.oldest_card, rng = (8, 0), np.random.default_rng(0)
    q, keys, out = narrow(rng.standard_normal((16, SIZE))), narrow(rng.standard_normal((8, SIZE))), unwritten(16, 8)
    try:
        trial.launch(kernel, 1, WARP, q, keys, out)
    finally:
        _check_fragments(trial.traffic)
    mistakes = {
        "That is dimensions 0 to 15 alone. A second mma must add 16 to 31.": q[:, :16] @ keys[:, :16].T,
        "That is dimensions 16 to 31 alone. Pass the first mma's sums to the second as C.": q[:, 16:] @ keys[:, 16:].T,
        "Both steps read dimensions 0 to 15. Move the columns on by 16.": 2 * q[:, :16] @ keys[:, :16].T,
    }
    usual = "Each lane reads its own elements, so check their order: a0 to a3, b0 and b1, each a pack_halves of two."
    hint = next((words for words, result in mistakes.items() if close(out, result).all()), usual)
    if np.isnan(out).any():
        hint = "Each lane has four results to write: two in row `quad`, and two in row `quad + 8`."
    trial.compare("out", out, q.astype(float) @ keys.T, hint)


def _check_fragments(traffic: Traffic) -> None:
    for access in traffic.to():
        (row, column), (quad, member) = access.place, divmod(access.thread, 4)
        rows = f"row {quad}" if access.array == "keys" else f"rows {quad} and {quad + 8}"
        require(
            row % 8 == quad and column % 8 // 2 == member,
            f"lane {access.thread} touches {access.element}, which is outside its fragment. Of `{access.array}` "
            f"it holds {rows}, and of every 8 columns, {2 * member} and {2 * member + 1}.{quoted(access.site)}",
        )
