"""The quantised weight formats and the NumPy ops on them, against llama.cpp's `gguf` package."""

import gguf
import numpy as np
import pytest

from refimpl.ops.experts import mix_experts
from refimpl.ops.formats.weights import WEIGHT_FORMATS, QuantisedMatrix, random_matrix
from refimpl.ops.linear import embed, linear
from refimpl.support.errors import KVFlashError

every_format = pytest.mark.parametrize("name", WEIGHT_FORMATS)


def by_gguf(matrix):
    return gguf.dequantize(matrix.blocks, gguf.GGMLQuantizationType[matrix.format.upper()])


@every_format
def test_any_bytes_give_the_bits_that_gguf_gives(name):
    stored, kind = WEIGHT_FORMATS[name], gguf.GGMLQuantizationType[name.upper()]
    assert (stored.ggml_type, stored.block_weights, stored.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    blocks = np.random.default_rng(0).integers(0, 256, (3, 50, stored.row_bytes(512)), np.uint8)
    matrix = QuantisedMatrix(name, blocks, (3, 50, 512))
    with np.errstate(invalid="ignore", over="ignore"):  # some of these scales are infinite
        ours, theirs = matrix.dequantise(), by_gguf(matrix)
    numbers = ~np.isnan(theirs)
    assert ours.dtype == np.float32 and numbers.mean() > 0.9 and np.isnan(ours[~numbers]).all()
    assert np.array_equal(ours[numbers].view(np.uint32), theirs[numbers].view(np.uint32))


@every_format
def test_random_weights_have_the_spread_asked_for(name):
    weights = by_gguf(random_matrix(name, (128, 512), 0.02, seed=1))
    assert weights.std() == pytest.approx(0.02, rel=0.05) and abs(weights.mean()) < 0.001


@every_format
def test_ops_treat_a_quantised_matrix_as_its_weights(name):
    rng, stack = np.random.default_rng(2), random_matrix(name, (3, 512, 256), 1 / 16, seed=3)
    x, ids, plain = rng.standard_normal((7, 256), np.float32), np.array([5, 0, 5], np.int32), by_gguf(stack)
    for tokens in (1, 3, 7):
        assert np.allclose(linear(x[:tokens], stack[1]), x[:tokens] @ plain[1].T, rtol=0, atol=1e-5)
    assert np.array_equal(embed(stack[2], ids), plain[2, ids]) and embed(stack[2], ids[:0]).shape == (0, 256)
    choice = rng.integers(0, 3, (7, 1), np.int32), rng.random((7, 1), np.float32)
    ours, theirs = (mix_experts(x, *choice, w[:, :256], w[:, 256:], w[:, 9:265], "silu") for w in (stack, plain))
    assert np.array_equal(ours, theirs)


def test_a_matrix_describes_itself_as_an_array_does():
    matrix = random_matrix("q4_k", (3, 5, 512), 1, seed=0)[1:, :4]
    assert (matrix.shape, len(matrix), matrix.nbytes, str(matrix.dtype)) == ((2, 4, 512), 2, 8 * 288, "q4_k")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: random_matrix("q9_k", (2, 256), 1, 0), "unknown weight format 'q9_k'"),
        (lambda: random_matrix("q4_k", (2, 96), 1, 0), "multiple of 256 weights, not 96"),
        (lambda: QuantisedMatrix("q8_0", np.zeros((2, 32), np.uint8), (2, 32)), r"uint8 \[2, 34\], not"),
        (lambda: random_matrix("q8_0", (2, 64), 1, 0)[:, :34], "columns"),
        (lambda: random_matrix("q8_0", (2, 2, 64), 1, 0)[..., :34], "columns"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(KVFlashError, match=message):
        mistake()
