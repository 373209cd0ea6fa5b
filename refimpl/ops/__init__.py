"""Every operation, defined once in NumPy. `cuda_kernels.ops` has a twin of each, with the same name and arguments.

Activations are float32. Weights are float32, float16 or bfloat16. Indices are int32.

The shape legend of the whole project:

    T  tokens in a batch      H  query heads      B  blocks in a pool        E  the model's width
    S  keys attended          G  KV heads         C  positions in a chunk    F  an MLP's inner width
    W  recent queries         D  a head's size    N  chunks                  V  the vocabulary
    L  paged layers           X  experts          K  experts per token       P  RoPE's rotated pairs
"""

from refimpl.ops.activations import gate, soft_cap
from refimpl.ops.attention import attend
from refimpl.ops.cold_experts import count_uses, fetch_experts
from refimpl.ops.delta import causal_conv, delta_rule
from refimpl.ops.experts import mix_experts, route
from refimpl.ops.hadamard import hadamard
from refimpl.ops.linear import embed, gated_mlp, linear, linears
from refimpl.ops.norms import rms_norm
from refimpl.ops.partial_attention import add_shares, attend_more, chunk_masses
from refimpl.ops.rope import rope
from refimpl.ops.rotation import rotate
from refimpl.ops.rows import get_rows, set_rows
from refimpl.ops.scoring import key_means, qk_scores, scan_chunks, scan_totals, scan_votes
from refimpl.ops.tree import tree_attend, tree_conv, tree_delta_rule


class Ops:
    """The type of `device.ops`, which is this package on the CPU and `cuda_kernels.ops` on a GPU."""

    attend = staticmethod(attend)
    attend_more = staticmethod(attend_more)
    causal_conv = staticmethod(causal_conv)
    count_uses = staticmethod(count_uses)
    delta_rule = staticmethod(delta_rule)
    embed = staticmethod(embed)
    fetch_experts = staticmethod(fetch_experts)
    gate = staticmethod(gate)
    gated_mlp = staticmethod(gated_mlp)
    get_rows = staticmethod(get_rows)
    hadamard = staticmethod(hadamard)
    key_means = staticmethod(key_means)
    linear = staticmethod(linear)
    linears = staticmethod(linears)
    mix_experts = staticmethod(mix_experts)
    qk_scores = staticmethod(qk_scores)
    rms_norm = staticmethod(rms_norm)
    rope = staticmethod(rope)
    rotate = staticmethod(rotate)
    route = staticmethod(route)
    chunk_masses = staticmethod(chunk_masses)
    add_shares = staticmethod(add_shares)
    scan_chunks = staticmethod(scan_chunks)
    scan_totals = staticmethod(scan_totals)
    scan_votes = staticmethod(scan_votes)
    set_rows = staticmethod(set_rows)
    soft_cap = staticmethod(soft_cap)
    tree_attend = staticmethod(tree_attend)
    tree_conv = staticmethod(tree_conv)
    tree_delta_rule = staticmethod(tree_delta_rule)


__all__ = [name for name in vars(Ops) if not name.startswith("_")]
