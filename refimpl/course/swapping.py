"""Putting a learner's ops in place of ours, inside the real forward passes."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

from refimpl.course import plain_cache
from refimpl.models.model import Model

Op = Callable[..., Any]


@contextmanager
def swapped_in(model: Model, **ops: Op) -> Iterator[Counter[str]]:
    """Within the block, the model and its `PlainCache` call these ops. It gives how often each has been called.

    The names are those of the exercises: attention, rope, delta_rule, route and rows_to_read.
    """
    calls: Counter[str] = Counter()

    def counted(name: str) -> Op:
        def op(*arguments: Any) -> Any:
            calls[name] += 1
            return ops[name](*arguments)

        return op

    with ExitStack() as patches:
        for name in ops:
            owner, adapt = (model.ops, _ADAPTERS[name]) if name in _ADAPTERS else (plain_cache, lambda op: op)
            patches.enter_context(patch.object(owner, name, adapt(counted(name))))
        yield calls


def _batched_rope(rope: Op) -> Op:
    def batched(x: np.ndarray, positions: np.ndarray, frequencies: np.ndarray, gain: float = 1.0) -> np.ndarray:
        return np.array([rope(x[t], int(position), frequencies, gain) for t, position in enumerate(positions)], x.dtype)

    return batched


def _batched_route(route: Op) -> Op:
    def batched(logits: np.ndarray, top_k: int, scoring: str, bias: Any = None, scales: Any = None) -> Any:
        bias = np.zeros(logits.shape[1], np.float32) if bias is None else bias
        chosen, shares = map(np.array, zip(*(route(row, top_k, scoring, bias) for row in logits), strict=True))
        return chosen, (shares if scales is None else shares * scales[chosen]).astype(np.float32)

    return batched


_ADAPTERS = {"rope": _batched_rope, "route": _batched_route}  # the exercises are about one token
