"""From Python to PTX, which needs no GPU, and on to machine code, which is kept on disk.

Numba's own cache goes stale when a device function in another file changes. The key here covers the whole package.
"""

import hashlib
import os
import re
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from cuda_kernels.dialect import Kernel, cuda
from refimpl.errors import KVFlashError
from refimpl.ops import formats

PACKAGE = Path(__file__).parents[1]
EARLY_START = (9, 0)  # the first compute capability that has it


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
    function = variant.kernel.py_func
    signature = tuple(map(_numba_type, variant.kinds))
    bounds = variant.threads, 1  # one thread block may take all the registers, or loads are put off to save some
    # Numba asks the current GPU which target a device function is for, even when it has been told.
    card = SimpleNamespace(compute_capability=variant.capability)
    with patch("numba.cuda.dispatcher.get_current_device", lambda: card):
        ptx, _ = cuda.compile_ptx(function, signature, cc=variant.capability, launch_bounds=bounds)
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = re.sub(rf"\b{mangled}", function.__name__, ptx)
    if registers := getattr(variant.kernel, "most_registers", None):  # PTX takes this or the bounds, not both
        ptx = re.sub(r"\.maxntid .*\n\.minnctapersm .*", f".maxnreg {registers}", ptx)
    return _starting_early(ptx) if variant.capability >= EARLY_START else ptx


def _starting_early(ptx: str) -> str:
    """Starting a small kernel takes longer than running it. So each lets the next one start at once, and then waits
    for those before it to end, unless it says itself where to wait. This is *programmatic dependent launch*.
    """
    wait = "griddepcontrol.wait;"
    opening = "griddepcontrol.launch_dependents; " + ("" if wait in ptx else wait)
    body = ptx.index("{", ptx.index(".entry")) + 1
    return f"{ptx[:body]}\n{opening}{ptx[body:]}"


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """PTX -> machine code. The driver could do this too, but it refuses PTX from a toolkit newer than itself."""
    from cuda.bindings import nvjitlink

    source = ptx.encode() + b"\0"
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


@cache
def _sources_digest() -> str:
    """Of every file that a kernel can take code or constants from."""
    paths = [*sorted(PACKAGE.rglob("*.py")), Path(formats.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def _tool_versions() -> str:
    from cuda.bindings import nvjitlink, nvvm

    return repr([sys.version, version("numba"), version("numba-cuda"), nvvm.version(), nvjitlink.version()])


def cache_key(variant: Variant) -> str:
    function, constants = variant.kernel.py_func, getattr(variant.kernel, "constants", ())
    identity = [
        _sources_digest(),
        _tool_versions(),
        function.__module__,
        function.__qualname__,
        constants,
        *variant[1:],
    ]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    if chosen := os.environ.get("KVFLASH_KERNEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvflash" / "kernels"


def cubin_path(variant: Variant) -> Path:
    """The file with this variant's machine code, which is compiled if it is not there yet."""
    path = cache_folder() / f"{variant.kernel.py_func.__name__}-{cache_key(variant)}.cubin"
    if not path.exists():
        _write_whole(path, assemble(compile_ptx(variant), variant.capability))
    return path


def _write_whole(path: Path, content: bytes) -> None:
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
