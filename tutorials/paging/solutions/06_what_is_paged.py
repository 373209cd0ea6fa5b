"""A solution to the exercise of paging lesson 6."""

from refimpl.cache_spec import Paged
from refimpl.course.exercises import check_bytes_per_token


def bytes_per_token(layout):
    return sum(2 * 4 * layer.heads.kv_heads * layer.heads.size for layer in layout if isinstance(layer, Paged))


print(check_bytes_per_token(bytes_per_token))
