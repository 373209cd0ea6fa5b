"""DeltaNet's short convolution over time. A thread takes a channel for several tokens, which share their inputs."""

from cuda_kernels.checks import expect, require
from cuda_kernels.dialect import ZERO, Kernel, cuda, device_function, float32, specialised
from cuda_kernels.ops.activations import silu
from cuda_kernels.runtime import ceil_div, element, empty, launch_per_element
from refimpl.ops.types import Array

STEPS = 8  # tokens for each thread, in a batch


@device_function
def _input(history: Array, x: Array, time: int, channel: int) -> float:
    """Row `time` of the history followed by x. Past the end, the last."""
    time = min(time - len(history), len(x) - 1)
    return history[time + len(history), channel] if time < 0 else x[time, channel]


@specialised
def make_causal_conv_kernel(conv_size: int, steps: int) -> Kernel:
    reach = conv_size - 1 + steps

    @cuda.jit
    def causal_conv_kernel(x: Array, weight: Array, history: Array, new_history: Array, out: Array) -> None:
        part, channel = element()
        if channel >= x.shape[1]:
            return
        inputs, weights = cuda.local.array(reach, float32), cuda.local.array(conv_size, float32)
        for offset in range(conv_size):
            weights[offset] = weight[channel, offset]
        for index in range(reach):
            inputs[index] = _input(history, x, part * steps + index, channel)
        for step in range(steps):
            time, total = part * steps + step, ZERO
            for offset in range(conv_size):
                total += inputs[step + offset] * weights[offset]
            if time < len(x):
                out[time, channel] = silu(total)
            if time == len(x) - 1:
                for offset in range(1, conv_size):
                    new_history[offset - 1, channel] = inputs[step + offset]

    return causal_conv_kernel


def causal_conv(x: Array, weight: Array, history: Array, new_history: Array) -> Array:
    """x [T, F], float32 weight [F, conv_size], history and new_history [conv_size - 1, F] -> [T, F]."""
    tokens, channels = expect("x", x, (None, None))
    _, conv_size = expect("weight", weight, (channels, None))
    expect("history", history, (conv_size - 1, channels))
    expect("new_history", new_history, history.shape)
    require(tokens > 0, "x must have at least one token")
    require(new_history is not history, "new_history must not be history, which other threads are still reading")
    out, steps = empty(tokens, channels), 1 if tokens == 1 else STEPS
    kernel = make_causal_conv_kernel(conv_size, steps)
    launch_per_element(kernel, ceil_div(tokens, steps), channels, x, weight, history, new_history, out)
    return out
