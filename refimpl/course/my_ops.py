"""Collecting the ops that a learner has written in the exercises, to run whole models on them."""

import ast
import io
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from refimpl.course import model_exercises
from refimpl.course.fixtures import CLONE, TOLERANCE, Fixture
from refimpl.course.swapping import Op, swapped_in

LESSON_OF = {"attention": 1, "rope": 2, "delta_rule": 4, "route": 5, "rows_to_read": 6}


def my_ops(folder: Path = CLONE / "tutorials" / "models") -> dict[str, Op]:
    """Read each op from its lesson's file, and keep those that pass their checks."""
    ops: dict[str, Any] = {}
    for name, number in LESSON_OF.items():
        (lesson,) = folder.glob(f"{number:02}_*.py")
        with redirect_stdout(io.StringIO()):
            op = _definitions_in(lesson).get(name)
            verdict = getattr(model_exercises, f"check_{name}")(op) if op else f"Not yet: write {name}."
        if verdict == "Right.":
            ops[name] = op
        print(f"{name:13}", "is yours" if name in ops else f"is ours, as lesson {number}'s check says: {verdict}")
    return ops


def compare(fixture: Fixture, ops: dict[str, Op]) -> bool:
    """Run the fixture's text on these ops, and say whether the logits are those of transformers."""
    with swapped_in(fixture.model, **ops) as calls:
        error = fixture.errors()[-1].max()
    used = ", ".join(f"{count} calls of your {name}" for name, count in calls.items()) or "none of your ops"
    print(f"{Path(fixture.model.name).name}: the largest error in a logit is {error:.0e}, with {used}")
    return bool(error <= TOLERANCE)


def _definitions_in(lesson: Path) -> dict[str, Any]:
    """Run a lesson's imports and functions, and what its exercise assigns, but none of its experiments."""
    source, names = lesson.read_text(encoding="utf-8"), dict[str, Any]()
    exercise_line = source[: max(source.find("## Exercise"), 0)].count("\n")
    for statement in ast.parse(source, lesson).body:
        in_the_answer = isinstance(statement, ast.Assign) and statement.lineno > exercise_line
        if in_the_answer or isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef):
            with suppress(NameError):  # a trial on the lesson's own data. If the op needs it, its check will say so
                exec(compile(ast.Module([statement], []), lesson, "exec"), names)
    return names
