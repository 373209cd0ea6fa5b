"""A solution to the exercise of paging lesson 2."""

from refimpl.course.exercises import check_position_in


def position_in(table, slot):
    for chunk, block in table.block_of.items():
        position = chunk * table.chunk + slot % table.chunk
        if block == slot // table.chunk and position < table.length:
            return position
    return -1  # the block is free, or the newest chunk has not got this far


print(check_position_in(position_in))
