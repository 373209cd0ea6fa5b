"""*Kernel fusion* beneath a plain forward pass: one token's norms, gates and additions share their launches.

Each takes a microsecond or two, nearly all of it spent waiting for the launch before. So while a step is recorded, an
op on the result of the last such launch replaces it by one that does both, and a quantised product does likewise.
`links.py` has the kernel, and `chain.py` decides what may be joined. A batch takes `norms.py` and `activations.py`.
"""

from cuda_kernels.ops import activations, norms
from cuda_kernels.ops.chains.chain import apply, serves
from refimpl.ops.types import Activation, Array


def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    """[..., E], float32 [E] or None -> [..., E]."""
    operand = 1.0 if weight is None else weight
    if serves("norm", x, operand) and (weight is None or getattr(weight, "shape", None) == x.shape[-1:]):
        return apply("norm", x, operand, float(eps))
    return norms.rms_norm(x, weight, eps)


def gate(x: Array, gates: Array, activation: Activation) -> Array:
    """x [..., F], gates [..., F] or [..., 1] -> [..., F]."""
    if (
        serves(activation, x, gates)
        and getattr(gates, "ndim", None) == x.ndim
        and activation in activations.ACTIVATIONS
    ):
        return apply(activation, x, gates)
    return activations.gate(x, gates, activation)
