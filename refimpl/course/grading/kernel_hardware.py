"""What the simulator cannot show: that Numba compiles a learner's kernel, and that a GPU gives the same answer.

A process that has the simulator on can do neither. So the learner's functions are pickled, code and all, and sent to
a second process, which runs this file. There `cuda` is the real one.
"""

import io
import os
import pickle
import re
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numba.cloudpickle import CloudPickler

from cuda_kernels import dialect, primitives, reductions
from cuda_kernels.dialect import Kernel, cuda

TARGET = (8, 0)  # the compute capability to compile for: the first with every instruction that the lessons use
# What these names stand for differs between the two processes, so they travel by name.
BY_NAME = {
    id(value): (module.__name__, name)
    for module in (reductions, primitives, dialect)
    for name, value in vars(module).items()
    if not name.startswith("_") and (callable(value) or name == "cuda")
}


class Job(NamedTuple):
    launches: list[tuple[Kernel, int, tuple]]  # to compile: a kernel, the size of its thread block, and its arguments
    calls: list[tuple[Callable[..., Any], tuple]]  # to make on a GPU: host code and its arguments
    oldest_card: tuple[int, int]


class Report(NamedTuple):
    card: str = ""  # that made the calls, if any did
    results: tuple = ()
    failure: str = ""
    file: str = ""  # and the line, where the compiler says that it failed
    line: int = 0


def ordinary_launch(kernel: Kernel, grid: Any, block: Any, *arguments: Any) -> list[np.ndarray]:
    """Copy the arrays to the device, launch, and copy them back, as Numba's manual does."""
    on_device = [cuda.to_device(each) if isinstance(each, np.ndarray) else each for each in arguments]
    kernel[grid, block](*on_device)
    return [each.copy_to_host() for each in on_device if hasattr(each, "copy_to_host")]


def on_hardware(job: Job) -> Report:
    message, worker = io.BytesIO(), _worker()
    try:
        _Sender(message).dump(job)
    except (pickle.PicklingError, TypeError) as error:
        return Report(failure=f"it uses a global that no kernel can: {error}")
    try:
        pickle.dump(message.getvalue(), worker.stdin)
        worker.stdin.flush()
        return Report(*pickle.load(worker.stdout))
    except BaseException:  # a Ctrl-C too: the next job must not get this one's report
        worker.kill()
        _worker.cache_clear()
        raise


@cache
def _worker() -> Any:
    """Kept between exercises, since it takes seconds to start. It ends when this process closes its input."""
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class _Sender(CloudPickler):
    def persistent_id(self, value: Any) -> Any:
        return BY_NAME.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ == "FakeCUDAKernel":
            return _jitted, (value.py_func, value._device)
        if isinstance(value, FunctionType) and hasattr(value, "is_device_function"):
            plain = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, value.__closure__)
            return _jitted, (plain, True)
        return super().reducer_override(value)


# The second process.


class _Receiver(pickle.Unpickler):
    def persistent_load(self, name: Any) -> Any:
        return getattr(import_module(name[0]), name[1])


def _jitted(function: Callable[..., Any], device: bool) -> Kernel:
    return cuda.jit(function, device=device)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a Ctrl-C is meant for the lesson
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the simulator has already shown what the kernel prints
    warnings.simplefilter("ignore")  # Numba warns that the lessons' grids are too small to fill a GPU
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(tuple(_attempt(pickle.load(sys.stdin.buffer))), replies)
        replies.flush()


def _attempt(message: bytes) -> Report:
    stage = "Numba cannot compile it"
    try:
        job = _Receiver(io.BytesIO(message)).load()
        _compile(job.launches)
        if not cuda.is_available() or (card := cuda.get_current_device()).compute_capability < job.oldest_card:
            return Report()
        name = card.name.decode() if isinstance(card.name, bytes) else card.name
        stage = f"it fails on the {name}"
        return Report(name, tuple(function(*arguments) for function, arguments in job.calls))
    except Exception as error:
        text = re.sub(r"\x1b\[\d*m", "", str(error))  # without its colours
        named = re.findall(r'File "(.+?)", line (\d+)', text) + re.findall(r"During: .*? at (.+) \((\d+)\)", text)
        file, line = next(((file, int(line)) for file, line in named if "site-packages" not in file), ("", 0))
        return Report(failure=f"{stage}: {_gist(text) or type(error).__name__}", file=os.path.abspath(file), line=line)


def _compile(launches: list[tuple[Kernel, int, tuple]]) -> None:
    from cuda_kernels.backends.compiler import Variant, assemble, compile_ptx, kind_of

    variants = {
        Variant(kernel, tuple(kind_of(x.item() if isinstance(x, np.generic) else x) for x in given), threads, TARGET)
        for kernel, threads, given in launches
    }
    for variant in variants:
        assemble(compile_ptx(variant), TARGET)


def _gist(report: str) -> str:
    """The one sentence of Numba's long report that says what is wrong."""
    if call := re.search(r"No implementation of function.*?>>> (.*?)$", report, re.DOTALL | re.MULTILINE):
        constant = " The shape of an array must be a constant." * call[1].startswith("array(")
        return f"a GPU has no {call[1].strip()}.{constant}"
    if name := re.search(r"Untyped global name '(\w+)'", report):
        return f"a kernel cannot use `{name[1]}`. A function of your own needs @cuda.jit(device=True)."
    if name := re.fullmatch(r"<ufunc '(\w+)'>", report):
        return f"a GPU has no np.{name[1]}. Use the `math` module."
    if "type list" in report:
        return "a kernel cannot build a list. Use a tuple or a `range`."
    return next((line for line in map(str.strip, report.splitlines()) if line and not line.startswith("Failed in")), "")
