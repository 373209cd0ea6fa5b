"""Every operation, defined once in NumPy. `cuda_kernels.ops` has a twin of each, with the same name and arguments.

Activations are float32. Weights are float32, float16 or bfloat16. Indices are int32.

The shape legend of the whole project:

    T  tokens in a batch      H  query heads      B  blocks in a pool        E  the model's width
    S  keys attended          G  KV heads         C  positions in a chunk    F  an MLP's inner width
    W  recent queries         D  a head's size    N  chunks                  V  the vocabulary
    L  paged layers           X  experts          K  experts per token
"""

from refimpl.ops.activations import gate, soft_cap
from refimpl.ops.attention import attend
from refimpl.ops.delta import causal_conv, delta_rule
from refimpl.ops.experts import mix_experts, route
from refimpl.ops.hadamard import hadamard
from refimpl.ops.linear import embed, gated_mlp, linear, linears
from refimpl.ops.norms import rms_norm
from refimpl.ops.rope import rope
from refimpl.ops.rows import get_rows, set_rows
from refimpl.ops.scoring import key_means, qk_scores, scan_chunks, scan_totals, scan_votes
from refimpl.ops.tree import tree_attend, tree_conv, tree_delta_rule

__all__ = [
    "attend",
    "causal_conv",
    "delta_rule",
    "embed",
    "gate",
    "gated_mlp",
    "get_rows",
    "hadamard",
    "key_means",
    "linear",
    "linears",
    "mix_experts",
    "qk_scores",
    "rms_norm",
    "rope",
    "route",
    "scan_chunks",
    "scan_totals",
    "scan_votes",
    "set_rows",
    "soft_cap",
    "tree_attend",
    "tree_conv",
    "tree_delta_rule",
]
