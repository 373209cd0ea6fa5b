"""Building a chain, on the host. While a pass is recorded, an op may take over the chain launched just before it."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from cuda_kernels.dialect import WARP, Kernel
from cuda_kernels.ops.chains.links import EACH, MOST_LINKS, Link, make_chain_kernel
from cuda_kernels.recorder import recorder
from cuda_kernels.runtime import allows_wide_loads, backend, empty, launch, threads_for, wide_loadable
from refimpl.ops.types import Array

AXES, MOST_THREADS = 4, 1024


class Chain(NamedTuple):
    arguments: Any  # as `links.py` nests them. They keep every array alive, so a later result cannot share its memory
    links: tuple[Link, ...] = ()
    results: tuple[Array, ...] = ()

    def has_written(self, array: Array) -> bool:
        start = backend().address(array)
        return any(0 <= start - backend().address(result) < result.nbytes for result in self.results)

    def ends_in(self, x: Array) -> bool:
        """Is x the whole of the last result, in any shape?"""
        return backend().address(x) == backend().address(self.results[-1]) and x.size == self.results[-1].size

    def can_take(self, x: Array, operand: Array | float) -> bool:
        """One more link. Operands are loaded before any link runs, and a transposition must keep rows whole."""
        keeps_rows = x.flags.c_contiguous or all(link.shape[2] == x.shape[-1] for link in self.links)
        is_ready = isinstance(operand, float) or not self.has_written(operand)
        return len(self.links) < MOST_LINKS and self.ends_in(x) and keeps_rows and is_ready

    def launch(self, kernel: Kernel, grid: tuple[int, ...], threads: int, *others: Any, shared_bytes: int = 0) -> None:
        """A kernel whose first argument is this chain. If it has links, the launch that made them is replaced."""
        launch(kernel, grid, threads, self.arguments, *others, shared_bytes=shared_bytes, replaces=bool(self.links))


def _last_chain() -> Chain | None:
    return current.offered() if (current := recorder.get()) else None


def chain_before(x: Array, threads: int) -> Chain:
    """The chain that made x [in], if a product with this many threads can run it too; otherwise an empty one."""
    chain = _last_chain()
    if chain and x.flags.c_contiguous and chain.ends_in(x) and x.size <= EACH * threads:
        return chain
    return Chain(wide_loadable(x))


def serves(operator: str, x: Any, operand: Any) -> bool:
    """Can a link work out this op? The operand is a number, or like x, a row of x, a column of x or one element."""
    if not (_are_floats(x) and 2 <= x.ndim <= AXES and len(x) == 1 and 0 < x.size <= EACH * MOST_THREADS):
        return False
    threads, left_over = divmod(x.shape[-1], EACH)  # of a row
    in_order = all(stride > 0 for stride, length in zip(x.strides, x.shape, strict=True) if length > 1)
    if left_over or not (in_order and allows_wide_loads(x)):
        return False
    if operator == "norm" and x.size > x.shape[-1] and WARP % threads:
        return False
    if type(operand) is float:
        return True
    if not (_are_floats(operand) and operand.shape in (x.shape, x.shape[-1:], (*x.shape[:-1], 1), (1,))):
        return False
    return operand.size == math.prod(operand.shape[:-1]) or allows_wide_loads(operand)


def _are_floats(x: Any) -> bool:
    return isinstance(x, backend().arrays.ndarray) and x.dtype == np.float32


def apply(operator: str, x: Array, operand: Array | float, eps: float = 0.0) -> Array:
    """An op that `serves` allows. x [1, ...] -> contiguous [1, ...]."""
    before, out = _last_chain(), empty(*x.shape)
    may_swap = operator in ("add", "multiply") and getattr(operand, "shape", None) == x.shape
    if before and may_swap and before.ends_in(operand) and serves(operator, operand, x):
        x, operand = operand, x

    own = (0, *[None] * (AXES - x.ndim))  # as [outer, inner, width]
    if not (before and before.can_take(x, operand)):
        before = Chain(x[own])
    kind: Literal["array", "column", "number"] = "number"
    if not isinstance(operand, float):
        kind = "column" if operand.shape[-1] == 1 else "array"
        operand = backend().arrays.broadcast_to(operand, x.shape)[own]
    rows = (x if before.links and not x.flags.c_contiguous else out)[own]
    strides = [stride // 4 if length > 1 else 0 for stride, length in zip(rows.strides, rows.shape, strict=True)]
    links = *before.links, Link(operator, kind, rows.shape, (strides[0], strides[1]))
    chain = Chain((before.arguments, operand, eps, out.reshape(-1)), links, (*before.results, out))

    kernel = make_chain_kernel(links, backend().capability >= (9, 0))
    launch(kernel, (1,), threads_for(x.size // EACH, MOST_THREADS), chain.arguments, replaces=bool(before.links))
    if current := recorder.get():
        current.offer(chain)
    return out
