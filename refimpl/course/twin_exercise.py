"""For the capstone's second half: a learner's attention inside the real engine, and the check of its property.

It needs Numba's simulator.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from hypothesis import is_hypothesis_test

from refimpl import ops
from refimpl.context import Context
from refimpl.course.grading.verdicts import exercise, explained, require
from refimpl.course.kernel_watcher import watching
from refimpl.course.property_exercises import failure_of, grade
from refimpl.course.village import load_trained, riddle
from refimpl.ops.types import BlockTable, Rows

Attend = Callable[..., np.ndarray]
NUMPY_ATTEND = ops.attend
HINTS = {
    "it reads the table's unused entries": "Do your tables end with entries of -1?",
    "it assumes that no chunk is absent": "Do your cases leave a chunk out, so that `starts` has a gap?",
    "it ignores the scale": "Do your cases vary `scale`?",
    "all heads read the first KV head": "Do your cases have more than one KV head?",
}
UNUSED_ENTRIES, NO_GAPS, NO_SCALE, ONE_KV_HEAD = HINTS


@contextmanager
def decoding_with(attend: Attend) -> Iterator[None]:
    """Within the block, the engine calls `attend` for a single token. NumPy still reads batches, which is quicker."""

    def op(q: np.ndarray, *others: Any) -> np.ndarray:
        *arguments, window = others
        return attend(q, *arguments) if len(q) == 1 and window is None else NUMPY_ATTEND(q, *others)

    with patch.object(ops, "attend", op):
        yield


def ready_to_answer() -> tuple[Context, list[int], str]:
    """The trained Qwen, with a story in a small pool; the question's last token, not yet read; and the right deed."""
    model, asked = load_trained("qwen"), riddle(seed=2, words=164, facts=8)
    assert model.tokenizer
    ids = model.tokenizer.encode(asked.prompt)
    context = Context(model, pool=32, policy="lru", kv="f32", chunk=4, tail=2)
    context.pin(asked.position, asked.position + 1)
    context.feed(ids[:-1])
    return context, ids[-1:], asked.deed


def _attend_with(
    bug: str, q: np.ndarray, keys: Rows, values: Rows, table: BlockTable, positions: np.ndarray, scale: float
) -> np.ndarray:
    if bug == UNUSED_ENTRIES:  # NumPy takes -1 for the last block
        table = BlockTable(table.blocks % len(keys.codes), np.where(table.blocks < 0, 0, table.starts))
    if bug == NO_GAPS:
        table = BlockTable(table.blocks, keys.codes.shape[2] * np.arange(len(table.blocks)))
    if bug == ONE_KV_HEAD:
        keys, values = keys.of_heads(slice(1)), values.of_heads(slice(1))
    return NUMPY_ATTEND(q, keys, values, table, positions, q.shape[2] ** -0.5 if bug == NO_SCALE else scale)


@exercise
def check_twin(answer: tuple[Attend, Callable[[Attend], None]]) -> None:
    attend, test = answer
    (context, last, deed), (twin, *_) = ready_to_answer(), ready_to_answer()
    with decoding_with(attend), watching() as traffic:
        logits = context.feed(last)
    require(traffic.launches, "`my_attend` launches no kernel.")
    error = np.abs(logits - twin.feed(last)).max()
    require(error <= 1e-3, f"in the engine, the logits are off by {error:.1e}.")
    print(f"With your kernel the model says '{deed}', and its logits are within {error:.0e} of NumPy's.")

    require(is_hypothesis_test(test), "the test needs @given above it.")
    if failure := failure_of(partial(test, attend)):
        raise AssertionError(f"your property fails on your own kernel. {explained(failure)}")
    grade(lambda bug: failure_of(partial(test, partial(_attend_with, bug))) if bug else None, HINTS)
