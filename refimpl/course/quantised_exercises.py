"""The check of the kernel lesson on quantised weights."""

import numpy as np

from cuda_kernels.dialect import WARP, Kernel
from refimpl.course.grading.kernel_checks import Trial, close, kernel_exercise, unwritten
from refimpl.course.grading.verdicts import require
from refimpl.ops.formats.weight_blocks import unpack
from refimpl.ops.formats.weights import random_matrix

ROWS, BLOCK = 2, 32


@kernel_exercise
def check_q4_1_kernel(kernel: Kernel, trial: Trial) -> None:
    matrix = random_matrix("q4_1", (ROWS, WARP * BLOCK), 1 / 32, seed=0)
    blocks = matrix.blocks.view(matrix.dtype.layout)
    qs, d, m = blocks["qs"].copy(), blocks["d"][..., 0].astype(np.float32), blocks["m"][..., 0].astype(np.float32)
    x, out = np.random.default_rng(0).standard_normal((WARP, BLOCK), np.float32), unwritten(ROWS)
    traffic = trial.launch(kernel, ROWS, WARP, qs, d, m, x, x.sum(axis=1), out)
    trial.compare("out", out, matrix.dequantise() @ x.ravel(), _hint(qs, d, m, x, out))
    require(traffic.most_cells("qs") <= BLOCK // 2, "it is right, but a lane should read only its own block of `qs`.")
    require(traffic.reads("x_sums"), "it is right, but apply the offset once for the block, by way of `x_sums`.")


def _hint(qs: np.ndarray, d: np.ndarray, m: np.ndarray, x: np.ndarray, out: np.ndarray) -> str:
    """Try the usual mistakes, to see whether one of them gives the learner's answer."""

    def scaled(stripe: int) -> np.ndarray:
        return d * (unpack(qs.reshape(-1, BLOCK // 2), 4, stripe).reshape(ROWS, WARP, BLOCK) * x).sum(axis=2)

    offsets = m * x.sum(axis=1)
    mistakes = {
        "The offsets are missing: add m * sum(x) for each block.": scaled(16).sum(axis=1),
        "Byte i holds codes i and i + 16, not two neighbours.": (scaled(1) + offsets).sum(axis=1),
        "That is one lane's block alone. Add up the warp's 32.": (scaled(16) + offsets)[:, 0],
    }
    matches = (hint for hint, answer in mistakes.items() if close(out, answer).all())
    return next(matches, "A block gives d * sum(code * x) + m * sum(x), and a row is the sum of its blocks.")
