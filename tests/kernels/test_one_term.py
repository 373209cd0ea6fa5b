"""The products of `precise=False`, in the simulator and on a GPU."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from kernel_cases import wide_delta_rule
from kernel_harness import assert_close, in_simulator, on_gpu
from kernel_inputs import normal
from ml_dtypes import bfloat16

from refimpl.decoding.speculation.speculator import MOST_NODES
from refimpl.ops.formats.weights import random_matrix
from refimpl.support.errors import KVFlashError

WIDE = 4  # tokens, as the simulator is slow


def wide_from_4_on(run, *arguments):
    with patch("cuda_kernels.ops.one_term.NARROW", WIDE - 1):
        return run(*arguments)


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "simulator":
        return partial(request.getfixturevalue("simulate"), wide_from_4_on, in_simulator)
    request.getfixturevalue("bfloat16_tensor_cores")
    return partial(wide_from_4_on, on_gpu)


def rounded_product(x, weight):
    return (x.astype(weight.dtype).astype(np.float64) @ weight.astype(np.float64).T).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("inputs", [7, 8])
def test_a_wide_batch_is_rounded_to_the_weights_type(run, dtype, inputs):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, WIDE, inputs), normal(rng, 3, inputs).astype(dtype)
    assert_close(run("linear/one_term", x, weight), rounded_product(x, weight), 1e-6)
    with pytest.raises(AssertionError):
        assert_close(x @ weight.astype(np.float32).T, rounded_product(x, weight), 1e-5)


def test_an_mlp_rounds_its_inner_activations_too(run):
    rng = np.random.default_rng(0)
    x, (gate, up, down) = normal(rng, WIDE, 4), (normal(rng, *s).astype(bfloat16) for s in [(5, 4), (5, 4), (4, 5)])
    gates = rounded_product(x, gate)
    expected = rounded_product(rounded_product(x, up) * gates / (1 + np.exp(-gates)), down)
    assert_close(run("gated_mlp/one_term", x, gate, up, down, "silu"), expected, 1e-5)


@pytest.mark.parametrize(
    ("tokens", "dtypes"),
    [(1, [bfloat16]), (WIDE - 1, [bfloat16]), (WIDE, [np.float32]), (WIDE, [bfloat16, np.float32])],
)
def test_other_products_have_the_precise_bits(run, tokens, dtypes):
    rng = np.random.default_rng(0)
    arguments = normal(rng, tokens, 8), *(normal(rng, 2, 8).astype(dtype) for dtype in dtypes)
    for ours, precise in zip(run("linears/one_term", *arguments), run("linears", *arguments), strict=True):
        assert_close(ours, precise, 0)


def test_so_do_those_with_quantised_weights(run):
    arguments = normal(np.random.default_rng(0), WIDE, 32), random_matrix("q8_0", (2, 32), 1.0, 0)
    assert_close(run("linear/one_term", *arguments), run("linear", *arguments), 0)


def test_so_does_a_narrow_batchs_delta_rule(run):
    sizes = {"tokens": WIDE - 1, "key_heads": 1, "heads": 1, "key_size": 16, "value_size": 16}
    arguments = wide_delta_rule(np.random.default_rng(0), **sizes)
    assert_close(run("delta_rule/one_term", *arguments), run("delta_rule", *arguments), 0)


def test_a_weight_of_the_wrong_shape_is_refused(run):
    x, weight = np.ones((WIDE, 4), np.float32), np.ones((3, 4), bfloat16)
    with pytest.raises(KVFlashError, match="weight must have the shape"):
        run("linear/one_term", x, weight.reshape(4, 3))
    with pytest.raises(KVFlashError, match="down_proj must have the shape"):
        run("gated_mlp/one_term", x, weight, weight, weight, "silu")


def narrow():
    from cuda_kernels.ops.one_term import NARROW

    return NARROW


def test_no_round_of_guesses_is_rounded(simulate):
    assert simulate(narrow) >= 1 + MOST_NODES
