"""From Python to PTX, which needs no GPU, and on to machine code, which is kept on disk.

Numba's own cache goes stale when a device function in another file changes. The key here covers the whole package.
"""

import hashlib
import logging
import os
import re
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from cuda_kernels.backends.toolchain import Release, compiler_build, linker_release
from cuda_kernels.backends.turing import for_turing
from cuda_kernels.dialect import Kernel, cuda
from refimpl.ops import formats
from refimpl.support.errors import KVFlashError
from refimpl.support.memory import no_garbage_collection

PACKAGE, FORMATS = Path(__file__).parents[1], Path(formats.__file__).parent
EARLY_START = (9, 0)  # the first compute capability that has it
EARLY_START_DRIVER = (12, 3)  # the first release whose graphs can record it
# For later cards NVVM unrolls fewer loops, and so moves arrays out of registers. They run this card's PTX too.
NEWEST_TARGET = (9, 0)
HOPPER_ALONE = ".target sm_90a"
CHECKSUM_BYTES = 32

Recipe = tuple[str, str, tuple | None]  # where a kernel comes from: a module, a name, and a factory's constants


class ArrayKind(NamedTuple):
    dtype: np.dtype
    axes: int
    contiguous: bool


class TupleKind(NamedTuple):
    named: type
    fields: tuple


def kind_of(argument: Any) -> Any:
    """What the compiler must know about a kernel's argument. It is cheaper to make than a Numba type."""
    if isinstance(argument, tuple):
        return TupleKind(type(argument), tuple(map(kind_of, argument)))
    if argument is None or isinstance(argument, int | float):
        return type(argument)
    lone_block = argument.ndim == 4 and argument.strides[0] > argument.nbytes > 0  # shares its pool's kernel
    return ArrayKind(argument.dtype, argument.ndim, argument.flags.c_contiguous and not lone_block)


def _numba_type(kind: Any) -> Any:
    from numba.cuda import types

    if isinstance(kind, TupleKind):
        return types.BaseTuple.from_types([_numba_type(field) for field in kind.fields], kind.named)
    if isinstance(kind, ArrayKind):
        element = "uint16" if kind.dtype.name == "bfloat16" else kind.dtype.name
        return types.Array(getattr(types, element), kind.axes, "C" if kind.contiguous else "A")
    return {int: types.int64, float: types.float32, type(None): types.none}[kind]


class Variant(NamedTuple):
    """Everything that one compilation depends on, the sources and the tools aside."""

    kernel: Kernel
    kinds: tuple
    threads: int
    capability: tuple[int, int]


def compile_ptx(variant: Variant) -> str:
    """PTX whose one entry point has the kernel's Python name, as profilers then show it."""
    function, target = variant.kernel.py_func, min(variant.capability, NEWEST_TARGET)
    signature = tuple(map(_numba_type, variant.kinds))
    bounds = variant.threads, 1  # one thread block may take all the registers, or loads are put off to save some
    # Numba asks the current GPU which target a device function is for, even when it has been told.
    card = SimpleNamespace(compute_capability=target)
    with patch("numba.cuda.dispatcher.get_current_device", lambda: card):
        ptx, _ = cuda.compile_ptx(function, signature, cc=target, launch_bounds=bounds)
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = re.sub(rf"\b{mangled}", function.__name__, ptx)
    if registers := getattr(variant.kernel, "most_registers", None):  # PTX takes this or the bounds, not both
        ptx = re.sub(r"\.maxntid .*\n\.minnctapersm .*", f".maxnreg {registers}", ptx)
    if variant.capability < (8, 0):
        return for_turing(ptx)
    if "wgmma" in ptx:  # only sm_90 itself has it, and it reads shared memory in whole runs of 1,024 bytes
        ptx = re.sub(r"(\.extern \.shared \.align) \d+", r"\1 1024", ptx.replace(".target sm_90", HOPPER_ALONE))
    return _starting_early(ptx) if variant.capability >= EARLY_START else ptx


def may_start_early(capability: tuple[int, int], driver: Release) -> bool:
    """If not, a kernel is launched in the usual way, and its two instructions for starting early do nothing."""
    return capability >= EARLY_START and driver >= EARLY_START_DRIVER


def _starting_early(ptx: str) -> str:
    """Starting a small kernel takes longer than running it. So each lets the next one start at once, and then waits
    for those before it to end, unless it says itself where to do either. This is *programmatic dependent launch*.
    """
    opening = " ".join(
        step for step in ["griddepcontrol.launch_dependents;", "griddepcontrol.wait;"] if step not in ptx
    )
    body = ptx.index("{", ptx.index(".entry")) + 1
    return f"{ptx[:body]}\n{opening}{ptx[body:]}"


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """PTX -> machine code. The driver could do this too, but it refuses PTX from a toolkit newer than itself."""
    from cuda.bindings import nvjitlink

    source = ptx.encode() + b"\0"
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability) + "a" * (HOPPER_ALONE in ptx)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    except nvjitlink.nvJitLinkError as error:
        nvjitlink.get_error_log(linker, log := bytearray(nvjitlink.get_error_log_size(linker)))
        cause = " ".join([str(error), *log.rstrip(b"\0").decode(errors="replace").split()])[:300]
        raise KVFlashError(
            f"NVIDIA's linker rejects a kernel ({cause}); install nvJitLink and NVVM from one CUDA version, "
            "or use --device cpu"
        ) from error
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


@cache
def _sources_digest() -> str:
    """Of every file that a kernel can take code or constants from."""
    paths = [path for folder in (PACKAGE, FORMATS) for path in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def _tool_versions() -> str:
    return repr([sys.version, version("numba"), version("numba-cuda"), compiler_build(), linker_release()])


def key_of(*identity: object) -> str:
    return hashlib.sha256(repr([_sources_digest(), _tool_versions(), *identity]).encode()).hexdigest()[:32]


def recipe_of(kernel: Kernel) -> Recipe:
    return getattr(kernel, "recipe", (kernel.py_func.__module__, kernel.py_func.__qualname__, None))


def cache_key(variant: Variant) -> str:
    return key_of(recipe_of(variant.kernel), *variant[1:])


def cache_folder() -> Path:
    if chosen := os.environ.get("KVFLASH_KERNEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvflash" / "kernels"


def cache_path(variant: Variant, card: tuple[int, int]) -> Path:
    return cache_folder() / f"{variant.kernel.py_func.__name__}-{cache_key(variant)}-sm_{card[0]}{card[1]}.cubin"


def announce(variant: Variant) -> None:
    logging.getLogger("kvflash").info("compiling %s, to keep for later runs", variant.kernel.py_func.__name__)


def machine_code(variant: Variant, card: tuple[int, int]) -> bytes:
    """A *cubin*, from the cache or newly compiled, for a `card` of the variant's compute capability or a later one.

    The driver is not told a cubin's length, and would read past the end of one that is cut off. So a file ends with
    a checksum.
    """
    path = cache_path(variant, card)
    with suppress(OSError):  # writing it says what is wrong with the folder
        content = path.read_bytes()
        if content == _with_checksum(cubin := content[:-CHECKSUM_BYTES]):
            return cubin
    announce(variant)
    with no_garbage_collection():  # Numba makes millions of objects, and looking them over takes a tenth of the time
        cubin = assemble(compile_ptx(variant), card)
    write_whole(path, _with_checksum(cubin))
    return cubin


def _with_checksum(cubin: bytes) -> bytes:
    return cubin + hashlib.sha256(cubin).digest()


def write_whole(path: Path, content: bytes) -> None:
    """Another process sees all of the file or none of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as part:
            part.write(content)
        os.replace(part.name, path)
    except OSError as error:
        raise KVFlashError(
            f"cannot keep compiled kernels in {path.parent} ({error.strerror}); set KVFLASH_KERNEL_CACHE to a folder"
        ) from error
