"""Memory that is no cache: the arrays that one batch passes through, and the rows that a policy keeps on the host.

These are estimates from above. tests/cli/test_plan_command.py compares them with what NumPy allocates.
"""

from refimpl.cache.model_cache import paged_layers
from refimpl.cache_spec import Paged, Sliding
from refimpl.checkpoints.weights import Survey
from refimpl.models.model import Model
from refimpl.paging.settings import Settings


def activation_bytes(model: Model, survey: Survey, settings: Settings, length: int) -> int:
    """A few float32 copies of the widest projection's output, and of the hidden state, for each token of a batch."""
    matrices = [request.shape for name, request in survey.requests.items() if request.is_matrix and ".layers." in name]
    experts = [layer.top_k * max(layer.inner, layer.width) // 2 for layer in survey.expert_layers]
    widest = max([shape[-2] for shape in matrices] + experts)
    return 4 * min(settings.batch_positions, length) * (6 * widest + 4 * model.width)


def score_bytes(model: Model, settings: Settings, length: int) -> int:
    """NumPy's attention holds a layer's scores, its masks, and its K and V in float32. A kernel holds none."""
    tokens, sizes = min(settings.batch_positions, length), []
    for memory in model.layout:
        if isinstance(memory, Paged | Sliding):
            reach = memory.window + settings.chunk if isinstance(memory, Sliding) else settings.pool or length
            keys, heads = min(reach + tokens, length), memory.heads
            sizes.append(keys * (tokens * (4 * heads.query_heads + 3) + 16 * heads.kv_heads * heads.size))
    return max(sizes)


def policy_bytes(policy: str, model: Model, settings: Settings, length: int) -> int:
    """For a text of this length. Both policies double their room as they grow. A user's own is not known."""
    layers, paged = paged_layers(model.layout)
    chunks, heads = settings.chunks_in(length), paged.heads
    floats = {"scan": settings.recent * heads.query_heads, "qk": heads.kv_heads * heads.size}  # per chunk and layer
    return 2 * 4 * chunks * len(layers) * floats.get(policy, 0)
