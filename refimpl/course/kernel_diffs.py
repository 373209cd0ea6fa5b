"""Showing a ladder's rungs in a lesson. The text is read from the rungs' own files, so it cannot drift from them."""

import ast
import difflib
from collections.abc import Sequence
from pathlib import Path

import cuda_kernels
from refimpl.course.pictures import show_source
from refimpl.support.errors import KVFlashError

OPS = Path(cuda_kernels.__file__).parent / "ops"
CONTEXT = 3  # unchanged lines on each side of a change


def show_rung(ladder: str, number: int, whole: bool = False, only: Sequence[str] = ()) -> None:
    """Rung `number` of the folder `cuda_kernels/ops/{ladder}`, as a difference from the rung below it.

    The first rung is shown `whole`. So should one be that keeps little of the last. `only` names the functions
    to show, in place of either.
    """
    if only:
        show_source(rung_functions(ladder, number, only))
    elif whole or number == 1:
        show_source(rung_code(ladder, number))
    else:
        show_source(rung_diff(ladder, number), language="diff")


def rung_code(ladder: str, number: int) -> str:
    """The rung's file, less its imports."""
    path = _rung_file(ladder, number)
    docstring, code = _parts(path)
    return "\n".join([f"# {ladder}/{path.name}", *docstring, "", *code])


def rung_functions(ladder: str, number: int, names: Sequence[str]) -> str:
    """These functions of the rung's file, with their decorators, in the order given."""
    path = _rung_file(ladder, number)
    source, functions = path.read_text(encoding="utf-8"), {}
    for each in ast.parse(source).body:
        if isinstance(each, ast.FunctionDef):
            first = min((decorator.lineno for decorator in each.decorator_list), default=each.lineno)
            functions[each.name] = "\n".join(source.splitlines()[first - 1 : each.end_lineno])
    return f"# from {ladder}/{path.name}\n" + "\n\n\n".join(functions[name] for name in names)


def rung_diff(ladder: str, number: int) -> str:
    """The rung's docstring, and then a unified diff of its code against the rung below."""
    before, after = _rung_file(ladder, number - 1), _rung_file(ladder, number)
    (_, old), (docstring, new) = _parts(before), _parts(after)
    names = f"{ladder}/{before.name}", f"{ladder}/{after.name}"
    minus, plus, *hunks = difflib.unified_diff(old, new, *names, n=CONTEXT, lineterm="")
    hunks = ["@@ ... @@" if line.startswith("@@") else line for line in hunks]  # its numbers leave out the imports
    return "\n".join([minus, plus, *(f" {line}" for line in docstring), *hunks])


def _rung_file(ladder: str, number: int) -> Path:
    if path := next((OPS / ladder).glob(f"rung{number}_*.py"), None):
        return path
    raise KVFlashError(f"cuda_kernels/ops/{ladder} has no rung {number}")


def _parts(path: Path) -> tuple[list[str], list[str]]:
    """The lines of its docstring, and those after its imports."""
    source = path.read_text(encoding="utf-8")
    docstring, *statements = ast.parse(source).body
    imports_end = max(each.end_lineno or 0 for each in statements if isinstance(each, ast.Import | ast.ImportFrom))
    lines = source.splitlines()
    return lines[: docstring.end_lineno], "\n".join(lines[imports_end:]).strip().splitlines()
