"""`qk_scores`, as a ladder. Every rung has `run(query, summaries)`, and the engine runs the last.

A chunk's score is summed in the same order wherever it stands in the batch, so equal chunks tie exactly.
"""

from types import ModuleType

from cuda_kernels.checks import expect, expect_groups, expect_head_size
from cuda_kernels.ops.qk import rung1_thread_per_chunk, rung2_warp_per_cosine, rung3_shared_queries
from refimpl.ops.types import Array

RUNGS: list[ModuleType] = [rung1_thread_per_chunk, rung2_warp_per_cosine, rung3_shared_queries]


def qk_scores(query: Array, summaries: Array) -> Array:
    """query [L, H, D], summaries [N, L, G, D] -> [N]."""
    return on_rung(RUNGS[-1], query, summaries)


def on_rung(rung: ModuleType, query: Array, summaries: Array) -> Array:
    layers, heads, size = expect("query", query, (None, None, None))
    _, _, kv_heads, _ = expect("summaries", summaries, (None, layers, None, size))
    expect_groups(heads, kv_heads)
    expect_head_size(size)
    return rung.run(query, summaries)
