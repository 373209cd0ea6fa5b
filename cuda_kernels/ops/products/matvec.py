"""Matrix products for one token. A launch costs as much as reading several MiB, so each kernel here does a lot."""

from itertools import accumulate, pairwise

from cuda_kernels.dialect import Kernel, block_index, cuda, device_function, specialised
from cuda_kernels.ops.activations import ACTIVATIONS
from cuda_kernels.ops.products.dot import DotPlan, make_block_dot, make_head_start, plan_dot
from cuda_kernels.runtime import ceil_div, empty, launch
from refimpl.ops.types import Activation, Array


@device_function
def own_rows(weights: tuple, rows: int) -> tuple[Array, int, int]:
    """This thread block's matrix, the first of its `rows` there, and the outputs of the matrices before."""
    index, first, before = 0, rows * block_index()[0], 0
    while first >= len(weights[index]):
        outputs = len(weights[index])
        index, first, before = index + 1, first - (outputs + rows - 1) // rows * rows, before + outputs
    return weights[index], first, before


@specialised
def make_matvec_kernel(plan: DotPlan) -> Kernel:
    head_start, dot = make_head_start(plan), make_block_dot(plan)

    @cuda.jit
    def matvec_kernel(x: Array, weights: tuple, out: Array) -> None:
        weight, first, before = own_rows(weights, 2)
        second = min(first + 1, len(weight) - 1)
        head_start(weight[first], weight[second])
        sums = dot(x[0], weight[first], weight[second])
        if cuda.threadIdx.x == 0:
            out[0, before + first], out[0, before + second] = sums

    return matvec_kernel


def matvecs(x: Array, weights: tuple[Array, ...]) -> tuple[Array, ...]:
    """x [1, in], and weights [out, in] of one type -> each one's [1, out]."""
    plan, edges = plan_dot(x, *weights), [0, *accumulate(map(len, weights))]
    out, pairs = empty(1, edges[-1]), sum(ceil_div(len(weight), 2) for weight in weights)
    launch(make_matvec_kernel(plan), (pairs,), plan.threads, x, weights, out)
    return tuple(out[:, first:stop] for first, stop in pairwise(edges))


@specialised
def make_gated_matvec_kernel(plan: DotPlan, activation: Activation) -> Kernel:
    head_start, dot, activate = make_head_start(plan), make_block_dot(plan), ACTIVATIONS[activation]

    @cuda.jit
    def gated_matvec_kernel(x: Array, gate_proj: Array, up_proj: Array, out: Array) -> None:
        row, _, _ = block_index()
        head_start(gate_proj[row], up_proj[row])
        gate, up = dot(x[0], gate_proj[row], up_proj[row])
        if cuda.threadIdx.x == 0:
            out[0, row] = up * activate(gate)

    return gated_matvec_kernel


def gated_matvec(x: Array, gate_proj: Array, up_proj: Array, activation: Activation) -> Array:
    """The first half of a gated MLP. x [1, E], and weights [F, E] of one type -> [1, F]."""
    plan, out = plan_dot(x, gate_proj, up_proj), empty(1, len(up_proj))
    launch(make_gated_matvec_kernel(plan, activation), (len(up_proj),), plan.threads, x, gate_proj, up_proj, out)
    return out
