"""The `check_` functions on other people's kinds of array: CuPy's, PyTorch's, and through them Triton's."""

import numpy as np
import pytest
from adapters import attention_by, set_rows_by

from refimpl.conformance import check_attention, check_hadamard, check_qk_scores, check_set_rows
from refimpl.device import open_device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("stored", "precision"), [(np.float32, "f32"), (np.float16, "f16")])
def test_our_attention_kernels(stored, precision):
    gpu = open_device("cuda")
    check_attention(attention_by(gpu.ops.attend, stored), to_device=gpu.upload, precision=precision, examples=5)


def test_our_other_kernels():
    gpu = open_device("cuda")
    check_set_rows(set_rows_by(gpu.ops.set_rows), to_device=gpu.upload)
    check_hadamard(gpu.ops.hadamard, to_device=gpu.upload)
    check_qk_scores(gpu.ops.qk_scores, to_device=gpu.upload, examples=5)


def test_a_triton_kernel_on_pytorch_tensors():
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def kernel(pool, x, slots, heads, chunk, size: tl.constexpr):
        token, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, size)
        slot = tl.load(slots + token)
        row = tl.load(x + (token * heads + head) * size + dims)
        tl.store(pool + ((slot // chunk * heads + head) * chunk + slot % chunk) * size + dims, row, mask=slot >= 0)

    def set_rows(pool, x, slots):
        kernel[x.shape[:2]](pool, x, slots, *pool.shape[1:])

    check_set_rows(set_rows, to_device=lambda array: torch.from_numpy(array).cuda(), examples=5)
