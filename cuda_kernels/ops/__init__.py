"""The twin of each op in `refimpl.ops`, which defines what it computes and has the legend of shapes.

Ops take CuPy arrays, or NumPy arrays in the simulator. They launch on the current stream and do not wait for the
device, so a CUDA graph can record them. For the same reason they cannot refuse an index that lies on the device,
and a bad row reads as NaN. `set_rows` is the exception, as a bad slot would lose data.
"""

from functools import partial

from cuda_kernels.ops import attention, qk, quantised, storing
from cuda_kernels.ops.activations import soft_cap
from cuda_kernels.ops.attention import attend, attend_more
from cuda_kernels.ops.chains import gate, rms_norm
from cuda_kernels.ops.cold_experts import count_uses, fetch_experts
from cuda_kernels.ops.convolution import causal_conv
from cuda_kernels.ops.delta import delta_rule
from cuda_kernels.ops.experts import mix_experts
from cuda_kernels.ops.hadamard import hadamard
from cuda_kernels.ops.linear import embed, gated_mlp, linear, linears
from cuda_kernels.ops.qk import qk_scores
from cuda_kernels.ops.rope import rope
from cuda_kernels.ops.rotation import rotate
from cuda_kernels.ops.routing import route
from cuda_kernels.ops.rows import get_rows
from cuda_kernels.ops.scanning import chunk_masses, scan_chunks
from cuda_kernels.ops.scoring import add_shares, key_means, scan_totals, scan_votes
from cuda_kernels.ops.storing import set_rows
from cuda_kernels.ops.tree import tree_attend, tree_conv, tree_delta_rule
from refimpl import ops as definitions

# LADDERS[op][rung] is a function with the op's arguments. Rungs are named after their files, lowest first.
LADDERS = {
    op: {rung.__name__.rpartition(".")[2]: partial(ladder.on_rung, rung) for rung in ladder.RUNGS}
    for op, ladder in [("attend", attention), ("set_rows", storing), ("qk_scores", qk), ("linear", quantised)]
}

__all__ = definitions.__all__
