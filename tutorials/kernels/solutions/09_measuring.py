"""A solution to the exercise of kernel lesson 9."""

from refimpl.course.measuring_exercise import check_attention_floor


def attention_floor(queries, keys, heads, kv_heads, size, kv_bytes, memory_rate, arithmetic_rate):
    stored = 2 * keys * kv_heads * size * kv_bytes
    in_and_out = 2 * queries * heads * size * 4
    operations = 4 * queries * heads * keys * size
    return max((stored + in_and_out) / memory_rate, operations / arithmetic_rate)


print(check_attention_floor(attention_floor))
