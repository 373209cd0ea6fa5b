"""Turing (sm_75, such as the T4) lacks three instructions that our kernels use, but has smaller forms of each.

They are replaced in the PTX, so that one kernel source serves every card. Nothing stands in for bfloat16.
"""

import re

# Its tensor cores take 8 columns of A at a time, not 16. In the names of `primitives.mma`, the first 8 are a0 and a1,
# which meet b0, and the others are a2 and a3, which meet b1. C is dealt out alike in both shapes.
MMA = (
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.f16\.f16\.f32 "
    r"(?P<out>{\S+}), {(?P<left>[^,]+,[^,]+),(?P<right>\S+)}, {(?P<b0>\S+),(?P<b1>\S+)}, (?P<c>{\S+});",
    r"{.reg .f32 t<4>; "
    r"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {t0,t1,t2,t3}, {\g<left>}, {\g<b0>}, \g<c>; "
    r"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 \g<out>, {\g<right>}, {\g<b1>}, {t0,t1,t2,t3};}",
)
PACK_HALVES = (  # it rounds one number at a time
    r"cvt\.rn\.f16x2\.f32 (?P<out>\S+), (?P<high>\S+), (?P<low>\S+);",
    r"{.reg .b16 a, b; cvt.rn.f16.f32 a, \g<low>; cvt.rn.f16.f32 b, \g<high>; mov.b32 \g<out>, {a, b};}",
)
NEIGHBOURS = (r"\.L2::256B", ".L2::128B")  # that a load brings to the L2 cache


def for_turing(ptx: str) -> str:
    for pattern, replacement in (MMA, PACK_HALVES, NEIGHBOURS):
        ptx = re.sub(pattern, replacement, ptx)
    return ptx
