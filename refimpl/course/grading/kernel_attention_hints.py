"""Why a learner's attention kernel is wrong, found in the order of its work: the rows, the scores, the softmax."""

import numpy as np

from refimpl.conformance.cases import Case
from refimpl.course.grading.kernel_checks import close
from refimpl.course.grading.verdicts import require
from refimpl.course.watching.kernel_traffic import SHARED, Traffic, quoted

# Each names the one step of `_online_softmax` that it gets wrong.
SOFTMAX_MISTAKES = {
    "no shrinking": "When `top` rises, the sums so far must shrink by exp(old top - new top). Neither does.",
    "total not shrunk": "`weighted` shrinks when `top` rises, but `total` must shrink with it.",
    "weighted not shrunk": "`total` shrinks when `top` rises, but `weighted` must shrink with it.",
    "new term shrunk": "Shrink only the old sums, and then add the new row's weight.",
    "top not kept": "`top` never changes. Keep the new maximum for the next row.",
    "value not weighed": "Multiply each value by its weight before you add it to `weighted`.",
    "weight not summed": "`total` is the sum of the weights, not of the scores or the rows.",
    "restarted": "Only the last chunk counts. Let `top`, `total` and `weighted` carry on from one entry to the next.",
}


def _visible_rows(case: Case) -> list[tuple[int, int]]:
    """(block, row), in the order of the text."""
    chunk, (position,) = case.inputs["keys"].shape[2], case.inputs["positions"]
    table = zip(case.inputs["blocks"].tolist(), case.inputs["starts"].tolist(), strict=True)
    return [(block, row) for block, start in table for row in range(chunk) if start + row <= position]


def check_nothing_else_is_read(traffic: Traffic, case: Case) -> None:
    """Each query head reads only the visible rows of its own KV head."""
    visible, blocks = _visible_rows(case), case.inputs["blocks"].tolist()
    group = case.inputs["q"].shape[1] // case.inputs["keys"].shape[1]
    for access in traffic.to("q"):
        head = access.block[1]
        require(access.place[0] == head, f"query head {head} reads {access.element}. Use `head`.{quoted(access.site)}")
    for array in ("keys", "values"):
        for access in traffic.to(array):
            (block, kv_head, row, dim), head = access.place, access.block[1]
            if block not in blocks:
                why = f"and block {block} is not in the table. Index the pool by `block`, not by `entry`"
            elif kv_head != head // group:
                why = f"but its KV head is {head // group}. Index the pool by `kv_head`"
            elif (block, row) not in visible:
                why = "which lies after the query's position, and may hold NaN. Take only the first `visible` rows"
            elif array == "values" and dim != access.thread:
                why = f"in thread {access.thread}. Each thread adds up its own dimension of the values, `dim`"
            else:
                continue
            raise AssertionError(f"query head {head} reads {access.element}, {why}.{quoted(access.site)}")


def check_everything_is_read(traffic: Traffic, case: Case) -> None:
    """It goes by query head 0."""
    visible, size = _visible_rows(case), case.inputs["q"].shape[2]
    for array in ("keys", "values"):
        accesses = traffic.to(array)
        require(accesses, f"it never reads `{array}`. Step {1 if array == 'keys' else 2} is missing.")
        read = {access.place for access in accesses if access.block[1] == 0}
        for block, row in visible:
            count = sum((block, 0, row, dim) in read for dim in range(size))
            place, site = f"{array}[{block}, 0, {row}]", quoted(accesses[0].site)
            require(
                count, f"query head 0 never reads {place}, which is visible. Take `visible` rows of each entry.{site}"
            )
            advice = "A score sums over every dimension" if array == "keys" else "Every thread must take in every row"
            require(count == size, f"query head 0 reads only {count} of the {size} numbers of {place}. {advice}.{site}")


def attention_hint(traffic: Traffic, case: Case, out: np.ndarray) -> str:
    """For a kernel that reads the right rows and gives the wrong `out`. It goes by query head 0."""
    blocks, rows = np.transpose(_visible_rows(case))
    products = case.inputs["keys"][blocks, 0, rows].astype(float) @ case.inputs["q"][0, 0]
    scale, values = case.inputs["scale"], case.inputs["values"][blocks, 0, rows]
    scores = scale * products
    for mistake, hint in SOFTMAX_MISTAKES.items():
        if close(out[0], _online_softmax(scores, values, rows, mistake), 1e-3).all():
            return hint
    if close(out[0], _online_softmax(products, values, rows), 1e-3).all():
        return "The scores are not scaled. Multiply each dot product by `scale`."
    if close(out[0], _online_softmax(products / scale, values, rows), 1e-3).all():
        return "Multiply by `scale`, rather than divide: it is already one over a square root."

    shared = [access for access in traffic.to(SHARED) if access.block[1] == 0]
    stored = np.array([access.value for access in shared if access.writes])
    for block, row, score, product in zip(blocks, rows, scores, products, strict=True):
        if shared and not (close(stored, score, 1e-3) | close(stored, product, 1e-3)).any():
            return (
                f"The score of keys[{block}, 0, {row}] should be {score:.4g}, and no thread stores that. It is `scale` "
                "times the sum of q[head, i] * keys[block, kv_head, row, i] over every i, starting from 0 for each row."
            )
    used = {(access.thread, access.cell) for access in shared if not access.writes}
    if len(used) < (rows.max() + 1) * len(out[0]):
        return "The scores are right, but every thread must read each of them: scores[row], for each visible row."
    return (
        "The rows and their scores are right, so the fault is in the softmax. With new_top = max(top, score), the old "
        "sums shrink by exp(top - new_top), and the row's weight is exp(score - new_top)."
    )


@np.errstate(all="ignore")
def _online_softmax(scores: np.ndarray, values: np.ndarray, rows: np.ndarray, mistake: str = "") -> np.ndarray:
    """scores [S], values [S, D], and each key's row in its chunk [S] -> [D]."""
    top, total, weighted = -1e30, np.float64(0), np.zeros(values.shape[1])
    for score, value, row in zip(scores, values, rows, strict=True):
        if mistake == "restarted" and row == 0:
            top = -1e30
        new_top = max(top, score)
        shrink, weight = 1 if mistake == "no shrinking" else np.exp(top - new_top), np.exp(score - new_top)
        weight = weight * shrink if mistake == "new term shrunk" else weight
        total *= 1 if mistake == "total not shrunk" else shrink
        weighted *= 1 if mistake == "weighted not shrunk" else shrink
        total += 1 if mistake == "weight not summed" else weight
        weighted += value if mistake == "value not weighed" else weight * value
        top = top if mistake == "top not kept" else new_top
    return weighted / total
