"""Which CUDA releases are at work: the compiler (NVVM), the linker (nvJitLink) and the driver.

Each is installed on its own, and other packages, such as PyTorch, bring or pin some of them.
"""

import re
from functools import cache

Release = tuple[int, ...]  # such as (12, 9)
DATA_LAYOUT = (  # older releases of NVVM take no shorter spelling
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64"
    "-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)


@cache
def compiler_build() -> tuple[int, ...]:
    """Such as (12, 9, 86). NVVM calls every release 2.0 when asked, but it signs its output, even an empty one."""
    from cuda.bindings import nvvm

    major, minor, *_ = nvvm.ir_version()
    source = (
        f'target triple = "nvptx64-nvidia-cuda"\ntarget datalayout = "{DATA_LAYOUT}"\n'
        f"!nvvmir.version = !{{!0}}\n!0 = !{{i32 {major}, i32 {minor}}}"
    ).encode()
    program = nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, source, len(source), "empty")
        nvvm.compile_program(program, 0, [])
        nvvm.get_compiled_result(program, ptx := bytearray(nvvm.get_compiled_result_size(program)))
    finally:
        nvvm.destroy_program(program)
    (build,) = re.findall(r"release \S+ V(\d+)\.(\d+)\.(\d+)", ptx.decode())
    return tuple(map(int, build))


def driver_release() -> Release:
    import cupy

    return divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)  # 12080 is 12.8


def linker_release() -> Release:
    from cuda.bindings import nvjitlink

    return nvjitlink.version()


def mismatch(driver: Release, compiler: Release, linker: Release) -> str | None:
    """Why these cannot run a kernel, and the cure.

    A driver loads machine code from any release of its own major version or an earlier one. A linker reads no PTX
    from a release later than itself.
    """
    found = "the driver is for CUDA {}.{}, the compiler is {}.{} and the linker {}.{}".format(
        *driver, *compiler, *linker
    )
    if driver[0] < max(compiler, linker)[0]:
        other_way = ", or install kvflash[cu12] in a new environment with no CUDA 13 package" * (driver[0] == 12)
        return f"{found}; update the driver{other_way}"
    if linker < compiler:
        package = "nvidia-nvjitlink-cu12" if compiler[0] == 12 else "nvidia-nvjitlink"
        return f'{found}; pip install "{package}=={compiler[0]}.{compiler[1]}.*"'
    return None
