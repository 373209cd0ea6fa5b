"""A solution to the exercise of paging lesson 1."""

from refimpl.course.exercises import check_pool_bytes


def pool_bytes(layers, kv_heads, size, slots, kv):
    per_32_numbers = {"f32": 128, "f16": 64, "q8_0": 32 + 2, "q4_0": 16 + 2}[kv]
    return layers * 2 * kv_heads * slots * size // 32 * per_32_numbers


print(check_pool_bytes(pool_bytes))
