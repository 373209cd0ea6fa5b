"""A solution to the exercise of models lesson 6."""

from refimpl.cache_spec import Shared, Sliding
from refimpl.course.model_exercises import check_rows_to_read


def rows_to_read(layout, layer, position):
    owner = layout[layer].source if isinstance(layout[layer], Shared) else layer
    if isinstance(layout[owner], Sliding):
        return owner, range(max(position - layout[owner].window + 1, 0), position + 1)
    return owner, range(position + 1)


print(check_rows_to_read(rows_to_read))
