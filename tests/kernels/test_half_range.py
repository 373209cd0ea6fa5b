"""F16 weights, with activations beyond either end of float16's range, on every path that rounds them to it."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from kernel_cases import HALF, SPLIT, gated_mlp, linears, mix_experts
from kernel_harness import assert_close, in_simulator, on_gpu

from refimpl import ops

SIZES = np.float32([1, 7e4, 1e-9, 1e12, 0])  # of the tokens, in turn; an MLP squares them
F16 = {"dtypes": [np.float16], "tokens": 5}
EXPERTS = {"dtype": np.float16, "top_k": 2, "activation": "silu"}
SMALL = {
    "linear": partial(linears, outputs=[3], inputs=40, **F16),
    "linear/one_term": partial(linears, outputs=[3], inputs=40, **F16),
    "gated_mlp": partial(gated_mlp, width=8, inner=5, **F16),
    "gated_mlp/one_term": partial(gated_mlp, width=8, inner=5, **F16),
    "mix_experts": partial(mix_experts, tokens=5, width=32, inner=32, **EXPERTS),
}
REAL = [
    *(("linear", partial(linears, outputs=[999], inputs=2048, **F16 | {"tokens": n})) for n in (1, 5, 64, 300)),
    *(("gated_mlp", partial(gated_mlp, width=1024, inner=2048, **F16 | {"tokens": n})) for n in (5, 300)),
    ("gated_mlp/one_term", partial(gated_mlp, width=1024, inner=2048, **F16 | {"tokens": 300})),
    ("mix_experts", partial(mix_experts, tokens=70, width=1024, inner=2048, **EXPERTS)),
]


def each_token_keeps_its_precision(run, twin, make):
    x, *others = make(np.random.default_rng(0))
    x *= np.resize(np.roll(SIZES, -1), len(x))[:, None]
    with patch("cuda_kernels.ops.one_term.NARROW", 1), patch("cuda_kernels.ops.experts.MANY_TOKENS", 2):
        actual = run(twin, x, *others)
    with np.errstate(over="ignore"):  # within a sigmoid or a tanh, where it does no harm
        expected = getattr(ops, twin.partition("/")[0])(x, *others)
    assert np.isfinite(expected).all()
    for token, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close(ours, theirs, HALF if "one_term" in twin else SPLIT, f"token {token}")


@pytest.mark.parametrize("twin", [pytest.param(twin, marks=[pytest.mark.slow] * (twin != "linear")) for twin in SMALL])
def test_in_the_simulator(simulate, twin):
    simulate(each_token_keeps_its_precision, in_simulator, twin, SMALL[twin])


@pytest.mark.gpu
@pytest.mark.parametrize(("twin", "make"), REAL)
def test_on_a_gpu(twin, make):
    each_token_keeps_its_precision(on_gpu, twin, make)
