"""Running the chosen experts. The choice stays on the device, so the launches are the same whichever it is."""

from cuda_kernels.checks import INT32, WEIGHT_TYPES, Shape, expect, expect_choice
from cuda_kernels.dialect import NAN, WARP, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.activations import ACTIVATIONS, gate
from cuda_kernels.ops.products.dot import DotPlan, make_block_dot, make_dot_parts, plan_dot
from cuda_kernels.ops.products.grouped_product import Queues, grouped_product, queue_up, serves
from cuda_kernels.ops.products.half_range import overflows, within_range
from cuda_kernels.ops.products.terms import gated_split, split
from cuda_kernels.ops.quantised import fused, grouped, may_use_tensor_cores
from cuda_kernels.ops.quantised.activations import as_halves
from cuda_kernels.ops.quantised.experts import pick_by_pick
from cuda_kernels.ops.quantised.packing import PackedMatrix, expect_packed
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.types import Activation, Array

MANY_TOKENS = 32  # with fewer, tokens seldom choose the same expert
MOST_WARPS = 8


@specialised
def make_expert_up_kernel(plan: DotPlan, activation: Activation) -> Kernel:
    dot, activate = make_block_dot(plan), ACTIVATIONS[activation]

    @cuda.jit
    def expert_up_kernel(x: Array, chosen: Array, gate_proj: Array, up_proj: Array, inner: Array) -> None:
        row, rank, token = block_index()
        expert = chosen[token, rank]
        gates = up = NAN
        if 0 <= expert < len(up_proj):
            gates, up = dot(x[token], gate_proj[expert, row], up_proj[expert, row])
        if cuda.threadIdx.x == 0:
            inner[token, rank, row] = up * activate(gates)

    return expert_up_kernel


@specialised
def make_expert_down_kernel(plan: DotPlan, top_k: int) -> Kernel:
    """An expert's rows are short. So a warp takes two, and a thread block the same two of all the chosen experts."""
    parts = make_dot_parts(plan)

    @cuda.jit
    def expert_down_kernel(inner: Array, chosen: Array, shares: Array, down_proj: Array, out: Array) -> None:
        weighted = cuda.shared.array((top_k, 2), float32)
        (pair, token, _), (warp, lane) = block_index(), divmod(thread_index(), WARP)
        first, second = 2 * pair, min(2 * pair + 1, out.shape[1] - 1)
        for rank in range(warp, top_k, MOST_WARPS):
            expert, share = chosen[token, rank], shares[token, rank]
            upper = lower = NAN
            if 0 <= expert < len(down_proj):
                upper, lower = parts(inner[token, rank], down_proj[expert, first], down_proj[expert, second], lane)
            upper, lower = warp_sum(upper), warp_sum(lower)
            if lane == 0:
                weighted[rank, 0], weighted[rank, 1] = share * upper, share * lower
        cuda.syncthreads()
        if thread_index() <= second - first:
            total = ZERO
            for rank in range(top_k):
                total += weighted[rank, thread_index()]
            out[token, first + thread_index()] = total

    return expert_down_kernel


@specialised
def make_expert_sum_kernel(top_k: int) -> Kernel:
    @cuda.jit
    def expert_sum_kernel(outputs: Array, chosen: Array, shares: Array, experts: int, out: Array) -> None:
        """A launch of its own, since atomic additions would come in a different order on each run."""
        (token, column), values, total = element(), cuda.local.array(top_k, float32), ZERO
        if column < out.shape[1]:
            for rank in range(top_k):  # all the loads come first, so that their waits overlap
                values[rank] = outputs[token, rank, column]
            for rank in range(top_k):
                total += values[rank] * shares[token, rank] + (ZERO if 0 <= chosen[token, rank] < experts else NAN)
            out[token, column] = total

    return expert_sum_kernel


@specialised
def make_pick_kernel(plan: DotPlan) -> Kernel:
    dot = make_block_dot(plan)

    @cuda.jit
    def pick_kernel(x: Array, chosen: Array, weights: Array, out: Array) -> None:
        pick, row, _ = block_index()
        own = weights[min(max(chosen[pick], 0), len(weights) - 1), row]
        product, _ = dot(x[pick * len(x) // len(out)], own, own)
        if cuda.threadIdx.x == 0:
            out[pick, row] = product

    return pick_kernel


def mix_experts(
    x: Array,
    chosen: Array,
    shares: Array,
    gate_proj: Array,
    up_proj: Array,
    down_proj: Array,
    activation: Activation,
) -> Array:
    """x [T, E], chosen and shares [T, K], gate_proj and up_proj [X, F, E], down_proj [X, E, F] -> [T, E]."""
    tokens, width = expect("x", x, (None, None))
    _, top_k = expect("chosen", chosen, (tokens, None), INT32)
    expect("shares", shares, (tokens, top_k))
    experts, inner_width, _ = _expect_stack("gate_proj", gate_proj, (None, None, width))
    _expect_stack("up_proj", up_proj, gate_proj.shape)
    _expect_stack("down_proj", down_proj, (experts, width, inner_width))
    expect_choice("activation", activation, ACTIVATIONS)
    if 0 < tokens < MANY_TOKENS and fused.can_mix(gate_proj, up_proj, down_proj, top_k):
        return fused.mix_few(x, chosen, shares, gate_proj, up_proj, down_proj, activation)
    if any(isinstance(stack, PackedMatrix) for stack in (gate_proj, up_proj, down_proj)):
        return _add_picks(
            _stack_by_stack(x, chosen, gate_proj, up_proj, down_proj, activation), chosen, shares, experts
        )
    expect("up_proj", up_proj, None, [gate_proj.dtype])

    if tokens >= MANY_TOKENS and all(map(serves, (gate_proj, up_proj, down_proj))):
        queues = queue_up(chosen, experts)
        up, gates = _grouped_products(x, queues, up_proj, gate_proj)
        if overflows(down_proj):
            (outputs,) = _grouped_products(gate(up, gates, activation), queues, down_proj)
        else:
            outputs = grouped_product(gated_split(up, gates, activation, down_proj.dtype), queues, down_proj)
        return _add_picks(outputs, chosen, shares, experts)

    out = empty(tokens, width)
    inner, plan = empty(tokens, top_k, inner_width), plan_dot(x, gate_proj, up_proj)
    kernel = make_expert_up_kernel(plan, activation)
    launch(kernel, (inner_width, top_k, tokens), plan.threads, x, chosen, gate_proj, up_proj, inner)

    kernel = make_expert_down_kernel(plan_dot(inner, down_proj, most_warps=1), top_k)
    threads = WARP * min(top_k, MOST_WARPS)
    launch(kernel, (ceil_div(width, 2), tokens), threads, inner, chosen, shares, down_proj, out)
    return out


def _expect_stack(name: str, stack: Array, shape: Shape) -> tuple[int, ...]:
    if isinstance(stack, PackedMatrix):
        return expect_packed(name, stack, shape)
    return expect(name, stack, shape, WEIGHT_TYPES)


def _grouped_products(x: Array, queues: Queues, *stacks: Array) -> tuple[Array, ...]:
    """x [T or T * K, in], and stacks [X, out, in] of one 16-bit type -> each one's [T * K, out]."""

    def multiply(x: Array) -> list[Array]:
        terms = split(x, stacks[0].dtype)
        return [grouped_product(terms, queues, stack) for stack in stacks]

    return within_range(multiply, x, stacks[0])


def _stack_by_stack(
    x: Array, chosen: Array, gate_proj: Array, up_proj: Array, down_proj: Array, activation: Activation
) -> Array:
    """Each pick's MLP [T * K, E]. In a GGUF file each of the three stacks has its own format, and one may have none."""

    def is_grouped(stack: Array) -> bool:
        return isinstance(stack, PackedMatrix) and may_use_tensor_cores(stack) and grouped.serves(stack)

    needs_tiles = len(x) >= MANY_TOKENS and any(map(is_grouped, (gate_proj, up_proj, down_proj)))
    tiles = grouped.cut_up(queue_up(chosen, len(up_proj))) if needs_tiles else None

    def project(x: Array, stack: Array) -> Array:
        if tiles and is_grouped(stack):
            return grouped.run(as_halves(x), tiles, stack)
        if isinstance(stack, PackedMatrix):
            return pick_by_pick(x, chosen, stack)
        out, plan = empty(chosen.size, stack.shape[1]), plan_dot(x, stack)
        launch(make_pick_kernel(plan), out.shape, plan.threads, x, chosen.ravel(), stack, out)
        return out

    if tiles and is_grouped(gate_proj) and is_grouped(up_proj) and gate_proj.format == up_proj.format:
        return project(grouped.run(as_halves(x), tiles, gate_proj, up_proj, activation=activation), down_proj)
    return project(gate(project(x, up_proj), project(x, gate_proj), activation), down_proj)


def _add_picks(outputs: Array, chosen: Array, shares: Array, experts: int) -> Array:
    """outputs [T * K, E], weighted by their shares -> [T, E]."""
    out = empty(len(chosen), outputs.shape[1])
    by_token = outputs.reshape(*chosen.shape, outputs.shape[1])
    launch_per_element(make_expert_sum_kernel(chosen.shape[1]), *out.shape, by_token, chosen, shares, experts, out)
    return out
