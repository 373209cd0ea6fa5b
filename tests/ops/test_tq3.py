"""tq3_0 against the original engine's own encoder and decoder."""

import numpy as np
import pytest
from oracles import GOLDEN_TQ3 as GOLDEN
from scripts import assert_same_bits
from tiny_checkpoints import tiny_model

from refimpl import Context, KVFlashError, ops
from refimpl.conformance import answers
from refimpl.ops.formats.kv import FORMATS

TQ3 = FORMATS["tq3_0"]


def test_every_value_has_the_originals_bits():
    stored = TQ3.decode(*TQ3.encode(GOLDEN["x"]))
    assert_same_bits(stored, GOLDEN["dequantised"])
    assert_same_bits(ops.rotate(GOLDEN["x"], TQ3.key_rotation), GOLDEN["rotated"])
    assert_same_bits(ops.rotate(stored, TQ3.value_rotation, inverse=True), GOLDEN["restored"])


def test_the_documented_layout_holds_the_originals_codes_and_scales():
    """Its blocks have 2 bytes of scale, 8 of low bits and 4 of high bits, in the elements' order."""
    codes, scales = TQ3.encode(GOLDEN["x"])
    blocks = GOLDEN["packed"].reshape(len(codes), -1, 14)
    assert scales.tobytes() == blocks[..., :2].tobytes() and codes.nbytes + scales.nbytes == blocks.nbytes
    low, high = (plane.view("<u4") for plane in np.split(codes, [64], axis=1))
    for d in range(256):
        block, j = blocks[:, d // 32], d % 32
        assert (low[:, d // 16] >> d % 8 * 4 + d // 8 % 2 * 2 & 3 == block[:, 2 + j // 4] >> j % 4 * 2 & 3).all()
        assert (high[:, d // 32] >> d % 8 * 4 + d // 8 % 4 & 1 == block[:, 10 + j // 8] >> j % 8 & 1).all()


def test_the_vectors_definition_agrees_with_the_original_wherever_rounding_has_no_say():
    clear = answers.tq3_0_is_clear(GOLDEN["x"])
    assert clear.sum() >= 40
    np.testing.assert_array_equal(answers.tq3_0(GOLDEN["x"][clear]), GOLDEN["dequantised"][clear])


def test_a_head_size_that_128_does_not_divide_is_refused_by_name():
    with pytest.raises(KVFlashError, match=r"tq3_0 needs .* multiple of 128, .* is 32; use f32, f16, q8_0 or q4_0"):
        Context(tiny_model("llama"), kv="tq3_0")
    with pytest.raises(KVFlashError, match="multiples of 128"):
        ops.rotate(np.ones((2, 64), np.float32), "randomised")
