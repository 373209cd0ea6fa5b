"""Short programs of small ops on one token, to be run op by op, fused, and in NumPy."""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from kernel_cases import FLOAT32, INTEGERS, matrix
from kernel_harness import assert_close, packed
from kernel_inputs import normal

from refimpl import ops as numpy_ops

GATES = ["silu", "gelu", "sigmoid", "softplus"]
PRODUCTS = ["linear", "linears", "mlp"]
OPERANDS = {
    "add": ["same", "swapped", "row", "number", "earlier"],
    "multiply": ["same", "one", "number"],
    "norm": ["row", "none"],
    **{name: ["same", "column", "gaps"] for name in GATES},
    **{name: [""] for name in ["transpose", "cap"]},
}


class Program(NamedTuple):
    """A step is "op/view/operand". It sees the last result `flat`, as [1, E], or by `heads`. A product comes last."""

    heads: tuple[int, int, int]  # a grid of them, and their size
    steps: str
    launches: int | None = None  # that are left when it is fused
    rows: int = 32  # of a product's matrices. A thread block with few of them has too few threads for a long chain

    def parsed(self):
        return [(*step.split("/"), "", "")[:3] for step in self.steps.split()]

    def shape(self, view):
        outer, inner, size = self.heads
        return (1, outer * inner, size) if view == "heads" else (1, outer * inner * size)

    def inputs(self):
        """x, and an operand for each step."""
        rng, (_, width) = np.random.default_rng(0), self.shape("flat")

        def operand(op, view, kind):
            if op in PRODUCTS:
                kinds = {"linear": ["q4_0"], "linears": ["q4_0", "q8_0"], "mlp": ["q4_0", "q4_0"]}[op]
                return [*(matrix(rng, each, self.rows, width) for each in kinds), matrix(rng, "q8_0", 32, self.rows)]
            *rows, size = shape = self.shape(view)
            shapes = {"row": (size,), "one": (1,), "column": (*rows, 1), "gaps": (*rows, 2 * size)}
            return normal(rng, *shapes.get(kind, shape))

        return normal(rng, 1, width), [operand(*step) for step in self.parsed()]

    def run_step(self, ops, arithmetic, number, results, operand):
        """`results` are those so far, x first."""
        op, view, kind = self.parsed()[number]
        x = results[-1].reshape(self.shape(view))
        if op == "mlp":
            return ops.gated_mlp(x, *operand, "silu")
        if op in PRODUCTS:
            return ops.linears(x, *operand[:-1])[-1]
        if op == "transpose":
            return arithmetic("multiply", x.reshape(1, *self.heads).swapaxes(1, 2), 1.0)
        if op == "cap":
            return ops.soft_cap(x, 30.0)
        earlier = results[max(len(results) - 2, 0)].reshape(x.shape)
        others = {"number": 0.3, "none": None, "earlier": earlier, "gaps": operand[..., x.shape[-1] :]}
        operand = others.get(kind, operand)
        if op == "norm":
            return ops.rms_norm(x, operand, 1e-6)
        if op in GATES:
            return ops.gate(x, operand, op)
        return arithmetic(op, operand, x) if kind == "swapped" else arithmetic(op, x, operand)

    def run(self, ops, arithmetic, x, operands):
        results = [x]
        for number, operand in enumerate(operands):
            results.append(self.run_step(ops, arithmetic, number, results, operand))
        return results

    def check(self, apart, fused):
        """Each result has the same bits either way, and is NumPy's for the results before it."""
        for number, operand in enumerate(self.inputs()[1]):
            op = self.parsed()[number][0]
            expected = self.run_step(numpy_ops, by_operators, number, apart[: number + 1], operand)
            tolerance = 2 * INTEGERS if op in PRODUCTS else FLOAT32 if op in ["norm", "cap", *GATES] else 0
            assert_close(apart[number + 1], expected, tolerance, f"step {number}")
            assert_close(fused[number + 1], apart[number + 1], 0, f"step {number}, fused,")


def by_operators(op, x, y):
    return x + y if op == "add" else x * y


@st.composite
def programs(draw, large):
    heads = st.sampled_from([(16, 3, 128), (2, 4, 256), (1, 11, 256), (2, 2, 8)] if large else [(2, 3, 16), (2, 2, 8)])
    steps = [
        f"{op}/{draw(st.sampled_from(['flat', 'heads']))}/{draw(st.sampled_from(OPERANDS[op]))}"
        for op in draw(st.lists(st.sampled_from(list(OPERANDS)), min_size=2, max_size=6))
    ]
    steps.append(draw(st.sampled_from(["", *PRODUCTS])))
    return Program(draw(heads), " ".join(steps), rows=2560 if large else 32)


MIXTURE_END = "sigmoid/flat/column add/flat/swapped add/flat/swapped norm/flat/row"
DELTA_END = "norm/heads/row silu/heads/same transpose"
SMALL = {
    "residual": Program((1, 3, 96), "add/flat/swapped norm/flat/row", 1),
    "delta": Program((2, 3, 16), f"{DELTA_END} linear", 1),
    "mixture": Program((1, 1, 32), f"{MIXTURE_END} linears", 1),
    "mlp": Program((1, 1, 32), "multiply/flat/number add/flat/row norm/flat/none mlp", 2),
    "two-norms": Program((1, 5, 64), "norm/flat/row add/flat/same multiply/flat/one norm/flat/row add/flat/number", 2),
    "own-result": Program((1, 2, 16), "gelu/heads/gaps norm/flat/none add/flat/earlier", 2),
    "rows-torn": Program((2, 2, 8), "norm/flat/row transpose", 2),
    "other-op": Program((1, 2, 16), "add/flat/same cap norm/heads/row", 3),
}
REAL = {
    "27b": Program((1, 1, 5120), "add/flat/swapped norm/flat/row linears", 1, 2560),
    "27b-delta": Program((16, 3, 128), f"{DELTA_END} linear", 1, 2560),
    "27b-mlp": Program((1, 1, 5120), "add/flat/swapped norm/flat/row mlp", 2, 2560),
    "too-few-threads": Program((1, 9, 256), "norm/flat/row mlp", 3),
    "35b": Program((1, 1, 2048), f"{MIXTURE_END} linears", 1),
    "widest": Program((1, 32, 256), "softplus/heads/column norm/heads/row norm/flat/row", 1),
}


@contextmanager
def fusing():
    """As in the run before a recording. Gives the launches that were not replacements."""
    from cuda_kernels.recorder import Recorder, recorder

    launches, counting = [], Recorder()
    counting.count_launch = lambda: launches.append(None)
    outside = recorder.set(counting)
    try:
        yield launches
    finally:
        recorder.reset(outside)


def run_twins(program, upload=np.asarray):
    from cuda_kernels import ops
    from cuda_kernels.ops.chains.chain import apply

    return program.run(ops, apply, *on_device(program, upload))


def on_device(program, upload):
    x, operands = program.inputs()
    return upload(x), [list(map(packed, each)) if isinstance(each, list) else upload(each) for each in operands]


def check_without_a_graph(program, upload=np.asarray, download=np.asarray):
    apart = run_twins(program, upload)
    with fusing() as launches:
        fused = run_twins(program, upload)
    program.check(list(map(download, apart)), list(map(download, fused)))
    assert program.launches in (None, len(launches))
