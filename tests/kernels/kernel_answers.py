"""Running a kernel lesson's solution, or a spoilt copy of it, through its check."""

import contextlib
import io
import re
import runpy
from pathlib import Path

TUTORIALS = Path(__file__).parents[2] / "tutorials"
SOLUTIONS = sorted(TUTORIALS.glob("kernels/solutions/0[1-8]_*.py"))  # those that are kernels
PROPERTY = TUTORIALS / "testing/solutions/05_kernel_properties.py"
TWIN = TUTORIALS / "capstone/solutions/02_your_kernel.py"


def solution(check):
    """The source of the solution that `check_{check}` judges, without the lesson's other checks."""
    sources = [path.read_text(encoding="utf-8") for path in [*SOLUTIONS, PROPERTY, TWIN]]
    (source,) = [source for source in sources if f"print(check_{check}(" in source]
    return re.sub(rf"^print\(check_(?!{check}\().*\n", "", source, flags=re.MULTILINE)


def edited(check, *edits):
    """`edits` are pairs: some text that occurs in the solution, and what to put in its place."""
    source = solution(check)
    for right, wrong in zip(edits[::2], edits[1::2], strict=True):
        assert right in source, right
        source = source.replace(right, wrong)
    return source


def printed(source, folder):
    """Needs the simulator. The source goes in a file, as a verdict quotes its lines."""
    (path := Path(folder) / "answer.py").write_text(source, encoding="utf-8")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()
