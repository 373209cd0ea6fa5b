"""Our own ops, behind the signatures that the checks call. An engine author writes the same few lines."""

import numpy as np

from refimpl import ops
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import BlockTable, Rows


def rows_of(codes):
    return Rows("f16" if codes.dtype == np.float16 else "f32", codes, codes[..., :0].astype(np.float16))


def attention_by(attend, stored=np.float32):
    def attention(q, keys, values, blocks, starts, positions, scale, window):
        keys, values = rows_of(keys.astype(stored)), rows_of(values.astype(stored))
        return attend(q, keys, values, BlockTable(blocks, starts), positions, scale, window or None)

    return attention


def set_rows_by(set_rows):
    return lambda pool, x, slots: set_rows(rows_of(pool), x, slots)


OURS = {
    "attention": attention_by(ops.attend),
    "set_rows": set_rows_by(ops.set_rows),
    "q8_0": lambda x: FORMATS["q8_0"].decode(*FORMATS["q8_0"].encode(x)),
    "q4_0": lambda x: FORMATS["q4_0"].decode(*FORMATS["q4_0"].encode(x)),
    "tq3_0": lambda x: FORMATS["tq3_0"].decode(*FORMATS["tq3_0"].encode(x)),
    "hadamard": ops.hadamard,
    "qk_scores": ops.qk_scores,
}
