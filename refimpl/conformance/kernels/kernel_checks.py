"""Point these at a function of your own. Each runs the hard cases, then random ones, and raises WrongOutput.

They share these options:

    to_device  turns each NumPy input into your kind of array, such as `cupy.asarray` or `torch.from_numpy`
    precision  that of your arithmetic, which sets the tolerance: "f32", "f16" or "bf16"
    examples   how many random cases follow the hard ones; 0 suits a kernel that is built for a few sizes
    skip       the names of hard cases to leave out
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypedDict, Unpack

import numpy as np
from hypothesis import given
from hypothesis.strategies import SearchStrategy

from refimpl.conformance import strategies
from refimpl.conformance.answers import PRECISIONS
from refimpl.conformance.cases import Case, hard_cases, set_rows_case
from refimpl.conformance.kernels.comparison import WrongOutput, compare, compare_bits, compare_ties
from refimpl.conformance.search import seeded
from refimpl.support.errors import KVFlashError, whole_number

Function = Callable[..., Any]


class Options(TypedDict, total=False):
    to_device: Function
    precision: str
    examples: int
    skip: Collection[str]


def check_attention(fn: Function, *, windows: bool = True, same_bits: bool = True, **options: Unpack[Options]) -> None:
    """`fn(q, keys, values, blocks, starts, positions, scale, window)` -> [T, H, D].

    `windows=False` keeps `window` at 0. `same_bits=False` lets the last bits depend on where the chunks lie.
    """
    if not windows:
        options["skip"] = [*options.get("skip", ()), "attention-window", "attention-window-gap", "attention-nan-window"]
    _check("attention", fn, strategies.attention_cases(windows), same_bits, **options)


def check_set_rows(fn: Function, **options: Unpack[Options]) -> None:
    """`fn(pool, x, slots)` writes into `pool`, or returns a new one. For a slot of -1 it must raise, or do nothing."""

    def pool_after(pool: Any, x: Any, slots: Any) -> Any:
        return pool if (result := fn(pool, x, slots)) is None else result

    _check("set_rows", pool_after, strategies.set_rows_cases(), **options)
    case = set_rows_case([-1])
    pool, x, slots = _arguments(case, options.get("to_device"))
    with suppress(Exception):
        pool = pool_after(pool, x, slots)
    if not np.array_equal(_on_host(pool), case.inputs["pool"]):
        raise WrongOutput("a slot of -1 reached a write; it must be refused, or skipped")


def check_quantisation(fn: Function, kv: str, **options: Unpack[Options]) -> None:
    """`fn(x)` quantises [R, D] to `kv`, in any layout, and returns it dequantised to float32. tq3_0 stays rotated."""
    if kv not in ("q8_0", "q4_0", "tq3_0"):
        raise KVFlashError(f'kv must be "q8_0", "q4_0" or "tq3_0", not {kv!r}')
    _check(kv, fn, strategies.rows_cases(kv), **options)


def check_hadamard(fn: Function, **options: Unpack[Options]) -> None:
    """`fn(x)`: [R, D] -> [R, D]."""
    _check("hadamard", fn, strategies.rows_cases("hadamard"), **options)


def check_qk_scores(fn: Function, *, same_bits: bool = True, **options: Unpack[Options]) -> None:
    """`fn(query, summaries)`: [L, H, D], [N, L, G, D] -> [N]. `same_bits=False` lets equal summaries nearly tie."""
    _check("qk_scores", fn, strategies.qk_cases(), same_bits, **options)


def _check(
    op: str,
    fn: Function,
    random_cases: SearchStrategy[Case],
    same_bits: bool = True,
    *,
    to_device: Function | None = None,
    precision: str = "f32",
    examples: int = 100,
    skip: Collection[str] = (),
) -> None:
    cases = {name: case for name, case in hard_cases().items() if case.op == op}
    if precision not in PRECISIONS:
        raise KVFlashError(f"unknown precision {precision!r}; choose one of {', '.join(PRECISIONS)}")
    if not set(skip) < cases.keys():
        raise KVFlashError(f"skip must be a list of some, and not all, of {', '.join(cases)}; it is {skip!r}")
    examples, outputs = whole_number("examples", examples, least=0), dict[str, np.ndarray]()

    def run(name: str, case: Case) -> None:
        try:
            output, expected = _on_host(fn(*_arguments(case, to_device))), case.expected()
            compare(op, output, expected, case.tolerance(expected, precision))
            if same_bits:
                compare_ties(output, case.ties)
                if case.same_bits_as in outputs:
                    compare_bits(op, output, outputs[case.same_bits_as], case.same_bits_as)
            outputs[name] = output
        except WrongOutput as wrong:
            raise WrongOutput(f"{name} ({case.about}): {wrong}") from None
        except Exception as error:
            error.add_note(f"in {name} ({case.about})")
            raise

    for name, case in cases.items():
        if name not in skip:
            run(name, case)
    if examples:
        seeded(examples)(given(random_cases)(lambda case: run("a random case", case)))()


def _arguments(case: Case, to_device: Function | None) -> list[Any]:
    convert = to_device or np.asarray
    return [convert(value.copy()) if isinstance(value, np.ndarray) else value for value in case.inputs.values()]


def _on_host(output: Any) -> np.ndarray:
    if output is None:
        raise WrongOutput("it returned nothing")
    if hasattr(output, "detach"):  # PyTorch, whose bfloat16 NumPy cannot take
        output = output.detach().cpu().double().numpy()
    elif hasattr(output, "copy_to_host"):  # Numba
        output = output.copy_to_host()
    elif hasattr(output, "__cuda_array_interface__"):  # CuPy
        output = output.get()
    return np.array(output, np.float64)
