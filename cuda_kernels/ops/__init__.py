"""The twin of each op in `refimpl.ops`, which defines what it computes and has the legend of shapes.

Ops take CuPy arrays, or NumPy arrays in the simulator. They launch on the current stream and never wait for the
device, so a CUDA graph can record them. For the same reason they cannot refuse an index that lies on the device:
a bad slot is not written, and a bad row reads as NaN.
"""

from cuda_kernels.ops.activations import gate, soft_cap
from cuda_kernels.ops.attention import attend
from cuda_kernels.ops.delta import causal_conv, delta_rule
from cuda_kernels.ops.experts import mix_experts, route
from cuda_kernels.ops.hadamard import hadamard
from cuda_kernels.ops.linear import embed, linear
from cuda_kernels.ops.norms import rms_norm
from cuda_kernels.ops.rope import rope
from cuda_kernels.ops.rows import get_rows, set_rows
from cuda_kernels.ops.scoring import key_means, qk_scores, scan_chunks
from cuda_kernels.ops.tree import tree_attend, tree_conv, tree_delta_rule

__all__ = [
    "attend",
    "causal_conv",
    "delta_rule",
    "embed",
    "gate",
    "get_rows",
    "hadamard",
    "key_means",
    "linear",
    "mix_experts",
    "qk_scores",
    "rms_norm",
    "rope",
    "route",
    "scan_chunks",
    "set_rows",
    "soft_cap",
    "tree_attend",
    "tree_conv",
    "tree_delta_rule",
]
