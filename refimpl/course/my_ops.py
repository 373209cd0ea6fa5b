"""Collecting the ops that a learner has written in the exercises, to run whole models on them."""

import ast
import io
import json
import sys
import textwrap
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from refimpl.course import model_exercises
from refimpl.course.fixtures import CLONE, TOLERANCE, Fixture
from refimpl.course.swapping import Op, swapped_in

LESSON_OF = {
    "attention": "01_one_token",
    "rope": "02_rope",
    "delta_rule": "04_gated_deltanet",
    "route": "05_experts",
    "rows_to_read": "06_windows_and_sharing",
}


def my_ops(folder: Path | None = None) -> dict[str, Op]:
    """Read each op from its lesson's script or notebook, and keep those that pass their checks.

    With no `folder`, it looks beside the running lesson, and then in the clone.
    """
    script = getattr(sys.modules["__main__"], "__file__", None)  # a notebook has none, and runs in its own folder
    folders = [folder] if folder else [Path(script).parent if script else Path(), CLONE / "tutorials" / "models"]
    ops: dict[str, Op] = {}
    for name, stem in LESSON_OF.items():
        files = [Path(each, stem + suffix).resolve() for each in folders for suffix in (".py", ".ipynb")]
        verdicts = []
        for lesson in filter(Path.exists, dict.fromkeys(files)):
            with redirect_stdout(io.StringIO()):
                op = _definitions_in(lesson).get(name)
                verdicts.append(getattr(model_exercises, f"check_{name}")(op) if op else f"Not yet: write {name}.")
            if op and verdicts[-1] == "Right.":
                ops[name] = op
                break
        why = f"lesson {int(stem[:2])}'s check says: {verdicts[0]}" if verdicts else f"{stem} is not in this folder"
        print(f"{name:13}", "is yours" if name in ops else f"is ours, as {why}")
    return ops


def compare(fixture: Fixture, ops: dict[str, Op]) -> bool:
    """Run the fixture's text on these ops, and say whether the logits are those of transformers."""
    with swapped_in(fixture.model, **ops) as calls:
        error = fixture.errors()[-1].max()
    used = ", ".join(f"{count} calls of your {name}" for name, count in calls.items()) or "none of your ops"
    print(f"{Path(fixture.model.name).name}: the largest error in a logit is {error:.0e}, with {used}")
    return bool(error <= TOLERANCE)


def _source_of(lesson: Path) -> str:
    """A notebook becomes a script, with comments for its prose and for any cell that is not plain Python."""
    text = lesson.read_text(encoding="utf-8")
    if lesson.suffix == ".py":
        return text
    cells = []
    for cell in json.loads(text)["cells"]:
        source = "".join(cell["source"])
        is_python = cell["cell_type"] == "code" and _parses(source)
        cells.append(source if is_python else textwrap.indent(source, "# "))
    return "\n".join(cells)


def _parses(source: str) -> bool:
    try:
        ast.parse(source)
    except SyntaxError:  # such as `%pip install`
        return False
    return True


def _definitions_in(lesson: Path) -> dict[str, Any]:
    """Run a lesson's imports and functions, and what its exercise assigns, but none of its experiments."""
    source, names = _source_of(lesson), dict[str, Any]()
    exercise_line = source[: max(source.find("## Exercise"), 0)].count("\n")
    for statement in ast.parse(source, lesson).body:
        in_the_answer = isinstance(statement, ast.Assign) and statement.lineno > exercise_line
        if in_the_answer or isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef):
            with suppress(NameError):  # a trial on the lesson's own data. If the op needs it, its check will say so
                exec(compile(ast.Module([statement], []), lesson, "exec"), names)
    return names
