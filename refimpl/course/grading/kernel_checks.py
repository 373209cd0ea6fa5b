"""How a kernel exercise is checked: in the simulator under the watcher, then by the compiler, then on any GPU."""

import linecache
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import Any

import numpy as np

from cuda_kernels import OLDEST_CARD
from cuda_kernels.dialect import Kernel
from refimpl.course.grading.kernel_hardware import Job, on_hardware, ordinary_launch
from refimpl.course.grading.verdicts import exercise, learners_line, require
from refimpl.course.kernel_watcher import watching
from refimpl.course.watching.kernel_traffic import SHARED, Traffic, quoted

CLOSE = 1e-4  # float32 arithmetic in another order, on numbers near 1
ACROSS_DEVICES = 1e-3  # the simulator's `math` works in float64, which shows when scores are near 110
# For errors whose own words would mean nothing to a newcomer, by some text that gives each away.
PLAIN_WORDS = {
    "_Watched": "this uses a whole array or row, but a kernel works on one number at a time. Index it down to one.",
    "Dim3": "`threadIdx`, `blockIdx`, `blockDim` and `gridDim` each have three axes. Take one, as in `threadIdx.x`.",
    "math range error": "`math.exp` overflows, where a GPU would give infinity. Subtract the highest value first.",
    "must be a sequence of integers": "the sizes of a launch must be whole numbers. To divide those, use //.",
    "'NoneType' and": "something here is None. A device function must `return` its result.",
    "and 'NoneType'": "something here is None. A device function must `return` its result.",
}


class Trial:
    """Runs a learner's answer in the simulator, and keeps each run so that real hardware can repeat it."""

    def __init__(self) -> None:
        self.traffic = Traffic()  # of the last run
        self.oldest_card = OLDEST_CARD
        self._launches: list[tuple[Kernel, int, tuple]] = []
        self._calls: list[tuple[Callable[..., Any], tuple]] = []
        self._results: list[Any] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run host code, which launches kernels itself."""
        self._calls.append((function, tuple(np.copy(x) if isinstance(x, np.ndarray) else x for x in arguments)))
        with watching() as self.traffic:
            result = function(*arguments)
        self._launches += [(launch.kernel, launch.threads, launch.arguments) for launch in self.traffic.launches]
        self._results.append(result)
        return result

    def launch(self, kernel: Kernel, grid: Any, block: Any, *arguments: Any, given: tuple[str, ...] = ()) -> Traffic:
        """`kernel[grid, block](*arguments)`. The exercise's skeleton already reads the arrays named in `given`."""
        require(hasattr(kernel, "py_func"), "a kernel needs @cuda.jit above it.")
        require(not kernel._device, "this is a device function, which cannot be launched. Take away `device=True`.")
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        for array, result in zip(arrays, self.call(ordinary_launch, kernel, grid, block, *arguments), strict=True):
            array[...] = result
        works = any(access.array not in given for access in self.traffic.accesses)
        require(works, "the kernel does nothing with the data. Fill the gap.")
        return self.traffic

    def compare(self, name: str, given: np.ndarray, right: np.ndarray, hint: str, tolerance: float = CLOSE) -> None:
        """Name the first wrong element of the argument `name`, and what the last run's log says of it."""
        if not len(wrong := np.argwhere(~close(given, right, tolerance))):
            return
        index, written = tuple(wrong[0].tolist()), set()
        for access in self.traffic.to(SHARED):
            if access.writes:
                written.add((access.block, access.cell))
            elif (access.block, access.cell) not in written:
                raise AssertionError(
                    f"thread {access.thread} reads {access.element}, which no thread has written. Shared memory does "
                    f"not start as zeros, but as whatever was there.{quoted(access.site)}"
                )
        if not self.traffic.writes(name):
            raise AssertionError(f"no thread writes to `{name}`. A kernel returns nothing: it fills an array. {hint}")
        was_written = any(access.writes and access.place == index for access in self.traffic.to(name))
        state = f"is {given[index]:.5g}" if was_written else "is never written"
        raise AssertionError(f"{name}{list(index)} {state}, and should be {right[index]:.5g}. {hint}")

    def repeat_on_hardware(self) -> str:
        if find_spec("numba_cuda") is None:
            return "It has only been simulated. To compile it as well, which needs no GPU, install the extra `ptx`."
        report = on_hardware(Job(self._launches, self._calls, self.oldest_card))
        if report.failure:
            line = linecache.getline(report.file, report.line).strip()
            where = f"\n    line {report.line}: {line}" if line else ""
            raise AssertionError(f"the simulator runs it, as it runs any Python, but {report.failure}{where}")
        if not report.card:
            return "Numba compiles it. There is no GPU here to run it on."
        for real, simulated in zip(report.results, self._results, strict=True):
            pairs = zip(real, simulated, strict=True)  # NaN is allowed only where the checked run had it too
            same = all((close(a, b, ACROSS_DEVICES) | (np.isnan(a) & np.isnan(b))).all() for a, b in pairs)
            require(same, f"it is right in the simulator, but the {report.card} gives other numbers.")
        return f"It also ran on the {report.card}, with the same results."


def kernel_exercise(check: Callable[[Any, Trial], None]) -> Callable[[Any], str]:
    """As `exercise`, for a `check(answer, trial)` that runs the answer by way of the trial."""

    @exercise
    @wraps(check)
    def whole_check(answer: Any) -> None:
        trial = Trial()
        try:
            check(answer, trial)
        except (AssertionError, NotImplementedError):
            raise
        except Exception as error:
            raise AssertionError(_explained(error)) from None
        print(trial.repeat_on_hardware())

    return whole_check


def close(given: np.ndarray, right: np.ndarray, tolerance: float = CLOSE) -> np.ndarray:
    """For each element. False on NaN, and true for equal infinities."""
    return np.isclose(given, right, rtol=0, atol=tolerance)


def unwritten(*shape: int) -> np.ndarray:
    """An output that starts as NaN, so that only a kernel that does the work can pass."""
    return np.full(shape, np.nan, np.float32)


def _explained(error: Exception) -> str:
    words = f"{type(error).__name__}: {error}"
    words = next((plain for sign, plain in PLAIN_WORDS.items() if sign in words), words)
    thread = "".join(f"{note}, " for note in getattr(error, "__notes__", ()))
    return f"{thread}{words}{'' if words[-1] in '.?' else '.'}{learners_line(error)}"
