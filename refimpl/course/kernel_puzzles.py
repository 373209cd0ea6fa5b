"""The checks of the eight puzzles in ordinary Numba, in kernel lessons 1 and 2."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from cuda_kernels.dialect import WARP, Kernel
from refimpl.course.grading.kernel_checks import Trial, close, kernel_exercise, unwritten
from refimpl.course.grading.verdicts import require
from refimpl.course.kernel_watcher import DOWN, UP
from refimpl.course.watching.kernel_traffic import SHARED


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _one_element_each(trial: Trial) -> None:
    most = trial.traffic.most_cells("out")
    require(most == 1, f"it is right, but one thread writes {most} elements. Use no loop: each thread takes its own.")


@kernel_exercise
def check_map(kernel: Kernel, trial: Trial) -> None:
    (x, y), out = _normal(2, 8), unwritten(8)
    trial.launch(kernel, 1, 8, x, y, out)
    trial.compare("out", out, x + y, "Thread i adds x[i] and y[i], and i is cuda.threadIdx.x.")
    _one_element_each(trial)


@kernel_exercise
def check_guard(kernel: Kernel, trial: Trial) -> None:
    for count, blocks, threads in [(10, 3, 4), (13, 2, 8)]:
        x, out = _normal(count), unwritten(count)
        traffic = trial.launch(kernel, blocks, threads, x, out)
        if len({access.cell for access in traffic.to("out")}) <= threads < len(traffic.to("out")):
            hint = "cuda.threadIdx.x starts again from 0 in each thread block. Use cuda.grid(1)."
        else:
            hint = f"Here x has {count} elements and a thread block {threads} threads. Write each, negative ones too."
        trial.compare("out", out, np.maximum(x, 0), hint)
        _one_element_each(trial)


@kernel_exercise
def check_two_axes(kernel: Kernel, trial: Trial) -> None:
    for queries, keys in [(5, 7), (3, 10)]:
        scores, out = _normal(queries, keys), unwritten(queries, keys)
        traffic = trial.launch(kernel, (-(-keys // 4), -(-queries // 2)), (4, 2), scores, out)
        swapped = any(access.place[1] // 4 != access.block[1] for access in traffic.to("out"))
        hint = "Query q sees the keys from 0 to q, its own included. The others get -math.inf."
        if swapped:
            hint = "cuda.grid(2) gives x and then y, and in this launch x runs along the keys."
        trial.compare("out", out, np.where(np.tri(queries, keys), scores, -np.inf), hint)
        _one_element_each(trial)


@kernel_exercise
def check_stride_loop(kernel: Kernel, trial: Trial) -> None:
    for count, blocks, threads, factor in [(21, 2, 4, 0.5), (40, 3, 2, -3.0), (3, 1, 8, 1.25)]:
        x, out, stride = _normal(count), unwritten(count), blocks * threads
        traffic = trial.launch(kernel, blocks, threads, x, factor, out)
        hint = f"Here {stride} threads share {count} elements, so each must loop, in steps of cuda.gridsize(1)."
        trial.compare("out", out, factor * x, hint if np.isnan(out).any() else f"It is x times {factor=}.")
        for access in traffic.to("out"):
            thread = access.block[1] * threads + access.thread
            require(
                access.cell % stride == thread,
                f"it is right, but thread {thread} of the grid writes {access.element}. Of {stride} threads, it should "
                f"take elements {thread}, {thread + stride} and so on, from cuda.grid(1) in steps "
                "of cuda.gridsize(1).",
            )


@kernel_exercise
def check_copies(halve_often: Callable[..., Any], trial: Trial) -> None:
    for count, times in [(10, 3), (300, 2)]:
        x = _normal(count)
        result = trial.call(halve_often, x, times)
        launches, copies = len(trial.traffic.launches), trial.traffic.copies
        require(launches > 0, "it launches no kernel. Fill the gap.")
        require(result is not None, "it returns nothing. Return the result, copied to the host.")
        require(isinstance(result, np.ndarray), "what it returns is still on the device. Use its .copy_to_host().")
        require(
            (copies.count(UP), copies.count(DOWN)) == (1, 1),
            f"it makes {copies.count(UP)} copies to the device and {copies.count(DOWN)} to the host, and one of "
            "each will do. A launch that is given a NumPy array copies it both ways.",
        )
        require(launches == times, f"with {times=} it should launch the kernel {times} times, not {launches}.")
        threads = trial.traffic.launches[0].threads
        require(threads == WARP, f"use thread blocks of {WARP}, not {threads}. The launch is [blocks, threads].")
        require(np.array_equal(x, _normal(count)), "it has changed the caller's x. Return a new array.")
        reached = len({access.cell for access in trial.traffic.to()})
        require(
            reached == count,
            f"the grid reaches only {reached} of {count} elements. Work out the number of thread blocks from len(x), "
            "rounding up.",
        )
        right = result.shape == x.shape and close(result, x / 2**times).all()
        require(right, "it returns the wrong numbers. Copy back the array that the kernel worked on, after the loop.")


@kernel_exercise
def check_device_function(kernel: Kernel, trial: Trial) -> None:
    (gate, up), out = 3 * _normal(2, 10), unwritten(10)
    trial.launch(kernel, 3, 4, gate, up, out)
    function = kernel.py_func
    called = [function.__globals__.get(name) for name in function.__code__.co_names]
    plain = [each for each in called if isinstance(each, FunctionType) and not hasattr(each, "is_device_function")]
    if plain:
        raise AssertionError(
            f"a kernel cannot call plain Python. Put @cuda.jit(device=True) above {plain[0].__name__}."
        )
    trial.compare("out", out, gate / (1 + np.exp(-gate)) * up, "silu(x) is x / (1 + exp(-x)), and only `gate` gets it.")
    helped = any(hasattr(each, "py_func") or hasattr(each, "is_device_function") for each in called)
    require(helped, "it is right, but the kernel calls no device function. Put the formula in `silu`.")
    _one_element_each(trial)
    (gate, up), out = _normal(2, 13), unwritten(13)
    trial.launch(kernel, 2, 8, gate, up, out)
    trial.compare("out", out, gate / (1 + np.exp(-gate)) * up, "There are 13 elements here. Guard by len(out).")


@kernel_exercise
def check_shared_memory(kernel: Kernel, trial: Trial) -> None:
    x, out = _normal(16), unwritten(16)
    traffic = trial.launch(kernel, 1, 16, x, out)
    right = np.convolve(x, np.ones(3))[:16]
    trial.compare("out", out, right, "out[i] is x[i] + x[i - 1] + x[i - 2], leaving out those before x[0].")
    most = traffic.most_cells("x")
    require(most == 1, f"it is right, but a thread reads {most} elements of x. Get its neighbours' from `tile`.")
    _one_element_each(trial)


@kernel_exercise
def check_shuffle(kernel: Kernel, trial: Trial) -> None:
    x, out = _normal(3, WARP), unwritten(3, WARP)
    x[1] -= 10  # so that a maximum which starts at 0 is wrong
    x[2, -1] = 5
    traffic, right = trial.launch(kernel, 3, WARP, x, out), x - x.max(axis=1, keepdims=True)
    hint = "Every lane needs the maximum of all 32. Shuffle the running maximum, at offsets of 16, 8, 4, 2 and 1."
    if close(out[:, 0], right[:, 0]).all():
        hint = "Only lane 0 ends with the maximum of all 32. With shfl_xor_sync every lane does."
    elif close(out[::2], right[::2]).all():
        hint = "This row is all negative. Start the maximum from the lane's own number, not from 0."
    elif close(out, x - right).all() or close(out, 0 * x).all():
        hint = "Keep the lane's own number in one variable and the maximum in another, and subtract at the end."
    trial.compare("out", out, right, hint)
    require(not traffic.to(SHARED), "it is right, but it uses shared memory. Within one warp, shuffles will do.")
    most = traffic.most_cells("x")
    require(most == 1, f"it is right, but a lane reads {most} elements of x. Read one, and get the others by shuffles.")
