"""Numba twins of the ops that a quantised model spends its time in, for the CPU. NumPy remains the definition.

Each has its op's name and arguments, and leaves to NumPy any case that it was not written for. They differ from NumPy
by float32's rounding alone, except where `products.py` rounds one token's activations.
"""

from refimpl.cpu_kernels import attention, elementwise, products
from refimpl.ops import Ops


class CompiledOps(Ops):
    attend = staticmethod(attention.attend)
    attend_more = staticmethod(attention.attend_more)
    gate = staticmethod(elementwise.gate)
    gated_mlp = staticmethod(products.gated_mlp)
    linear = staticmethod(products.linear)
    linears = staticmethod(products.linears)
    mix_experts = staticmethod(products.mix_experts)
    rms_norm = staticmethod(elementwise.rms_norm)
    rope = staticmethod(elementwise.rope)
    scan_chunks = staticmethod(attention.scan_chunks)
    set_rows = staticmethod(elementwise.set_rows)
