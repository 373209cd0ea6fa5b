"""A gated MLP in two launches like rung 6's, and a few tokens' chosen experts in two as well.

The first launch has a band of the gate's rows and the same band of the up-projection's, and so can apply the gate.
For experts it also applies each one's share. Their weighted sum is then a single product: of all the chosen experts'
inner activations, end to end, with their down-projections side by side.
"""

from typing import NamedTuple

from cuda_kernels.dialect import (
    FLOATS,
    NAN,
    DeviceFunction,
    Kernel,
    block_index,
    cuda,
    device_function,
    do_nothing,
    specialised,
    thread_index,
)
from cuda_kernels.ops.activations import ACTIVATIONS
from cuda_kernels.ops.chains.chain import chain_before
from cuda_kernels.ops.quantised.bands import REGISTERS, Plan, make_band_functions, make_multiply, plan_bands, serves
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.primitives import await_earlier_kernels, let_next_kernel_start
from cuda_kernels.runtime import ceil_div, empty, launch, wide_loadable
from refimpl.ops.types import Activation, Array


def can_gate(gate_proj: Array, up_proj: Array) -> bool:
    return _are_rounded(gate_proj, up_proj) and gate_proj.format == up_proj.format and serves(up_proj.shape[-1])


def can_mix(gate_proj: Array, up_proj: Array, down_proj: Array, top_k: int) -> bool:
    return can_gate(gate_proj, up_proj) and _are_rounded(down_proj) and serves(top_k * down_proj.shape[-1])


def _are_rounded(*weights: Array) -> bool:
    return all(isinstance(weight, PackedMatrix) and not weight.unrounded for weight in weights)


def _make_gated(plan: Plan, activation: Activation) -> tuple[DeviceFunction, DeviceFunction]:
    """As `make_multiply`, for the gate's band and the up-projection's. Each gives a patch half of its rows."""
    half, activate = plan.tall // 2, ACTIVATIONS[activation]
    load_half, prefetch_half = make_band_functions(plan.format, plan.pieces, half)

    @device_function
    def load(bands: tuple, first: int, piece: int, words: Array) -> None:
        load_half(bands[0], first // 2, piece, words)
        load_half(bands[1], first // 2, piece, words[half:])

    @device_function
    def prefetch(bands: tuple, first: int, stop: int) -> None:
        prefetch_half(bands[0], first // 2, stop // 2)
        prefetch_half(bands[1], first // 2, stop // 2)

    multiply, product = make_multiply(plan, load, prefetch)

    @device_function
    def gated(memory: Array, row: int) -> float:
        upper = row + row // half * half
        return activate(product(memory, upper)) * product(memory, upper + half)

    return multiply, gated


@specialised
def make_gated_kernel(plan: Plan, activation: Activation) -> Kernel:
    multiply, gated = _make_gated(plan, activation)

    @cuda.jit
    def persistent_gated_kernel(x: Array, gate_proj: tuple, up_proj: tuple, rows: int, out: Array) -> None:
        memory, first = cuda.shared.array(0, FLOATS), block_index()[0] * rows
        own_rows = min(rows, len(out) - first)
        multiply(x, ((gate_proj, first), (up_proj, first)), 2 * own_rows, up_proj, memory)
        if thread_index() < own_rows:
            out[first + thread_index()] = gated(memory, thread_index())

    persistent_gated_kernel.most_registers = REGISTERS
    return persistent_gated_kernel


def gated_product(x: Array, gate_proj: PackedMatrix, up_proj: PackedMatrix, activation: Activation) -> Array:
    """The first half of a gated MLP. x [1, E], and weights [F, E] -> [1, F]."""
    (plan, rows), out = plan_bands(up_proj.format, x.shape[1], 2 * len(up_proj)), empty(len(up_proj))
    chain, rows = chain_before(x[0], plan.threads), rows // 2
    kernel, grid = make_gated_kernel(plan._replace(links=chain.links), activation), (ceil_div(len(out), rows),)
    arguments = gate_proj.planes, up_proj.planes, rows, out
    chain.launch(kernel, grid, plan.threads, *arguments, shared_bytes=plan.shared_bytes(2 * rows))
    return out[None]


class Choices(NamedTuple):
    chosen: Array  # [T, K]
    shares: Array
    experts: int


@device_function
def _expert_of(choices: Choices, token: int, rank: int) -> int:
    """Some expert, if the choice is out of range."""
    return min(max(choices.chosen[token, rank], 0), choices.experts - 1)


@device_function
def _await_choices() -> None:
    """Without them, no weight can be asked for."""
    let_next_kernel_start()
    await_earlier_kernels()


@specialised
def make_experts_up_kernel(plan: Plan, activation: Activation, inner_width: int) -> Kernel:
    (multiply, gated), early = _make_gated(plan, activation), plan.starts_early

    @cuda.jit
    def experts_up_kernel(
        x: Array, choices: Choices, gate_proj: tuple, up_proj: tuple, rows: int, inner: Array
    ) -> None:
        memory, (part, rank, token) = cuda.shared.array(0, FLOATS), block_index()
        if early:
            _await_choices()
        expert, own_rows = _expert_of(choices, token, rank), min(rows, inner_width - part * rows)
        share = choices.shares[token, rank] if expert == choices.chosen[token, rank] else NAN
        first = expert * inner_width + part * rows
        multiply(x[token], ((gate_proj, first), (up_proj, first)), 2 * own_rows, up_proj, memory)
        if thread_index() < own_rows:
            inner[token, rank * inner_width + part * rows + thread_index()] = share * gated(memory, thread_index())

    experts_up_kernel.most_registers = REGISTERS
    return experts_up_kernel


@specialised
def make_experts_down_kernel(plan: Plan, inner_width: int, width: int) -> Kernel:
    own_pieces, early = inner_width // PIECE, plan.starts_early
    load_own, _ = make_band_functions(plan.format, own_pieces, plan.tall)

    @device_function
    def locate(band: tuple, piece: int) -> tuple[tuple, int]:
        """The band of the expert that this piece of the inner activations belongs to, and the piece there."""
        (planes, choices, first), (rank, own_piece) = band, divmod(piece, own_pieces)
        return (planes, _expert_of(choices, block_index()[1], rank) * width + first), own_piece

    @device_function
    def load(band: tuple, first: int, piece: int, words: Array) -> None:
        own_band, own_piece = locate(band, piece)
        load_own(own_band, first, own_piece, words)

    multiply, product = make_multiply(plan, load, do_nothing)

    @cuda.jit
    def experts_down_kernel(inner: Array, choices: Choices, down_proj: tuple, rows: int, out: Array) -> None:
        memory, (part, token, _) = cuda.shared.array(0, FLOATS), block_index()
        if early:
            _await_choices()
        own_rows = min(rows, width - part * rows)
        multiply(inner[token], (down_proj, choices, part * rows), own_rows, down_proj, memory)
        if thread_index() < own_rows:
            out[token, part * rows + thread_index()] = product(memory, thread_index())

    experts_down_kernel.most_registers = REGISTERS
    return experts_down_kernel


def mix_few(
    x: Array,
    chosen: Array,
    shares: Array,
    gate_proj: PackedMatrix,
    up_proj: PackedMatrix,
    down_proj: PackedMatrix,
    activation: Activation,
) -> Array:
    """`mix_experts`, where each token reads its experts' weights for itself."""
    (tokens, top_k), (experts, inner_width, width) = chosen.shape, up_proj.shape
    choices, inner, out = Choices(chosen, shares, experts), empty(tokens, top_k * inner_width), empty(tokens, width)

    plan, rows = plan_bands(up_proj.format, width, *[2 * inner_width] * chosen.size)
    rows //= 2
    kernel = make_experts_up_kernel(plan, activation, inner_width)
    arguments = wide_loadable(x), choices, gate_proj.planes, up_proj.planes, rows, inner
    grid = ceil_div(inner_width, rows), top_k, tokens
    launch(kernel, grid, plan.threads, *arguments, shared_bytes=plan.shared_bytes(2 * rows))

    plan, rows = plan_bands(down_proj.format, top_k * inner_width, *[width] * tokens)
    kernel, grid = make_experts_down_kernel(plan, inner_width, width), (ceil_div(width, rows), tokens, 1)
    launch(
        kernel, grid, plan.threads, inner, choices, down_proj.planes, rows, out, shared_bytes=plan.shared_bytes(rows)
    )
    return out
