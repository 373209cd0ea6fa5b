"""Building one lesson's page, for the tests that open it in a browser."""

import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
BUILD = "import pathlib, sys, build_site; build_site.build_site(pathlib.Path(sys.argv[1]), sys.argv[2])"


def lesson_page(lesson, folder):
    """`lesson` is the path of its script, or a pattern under tutorials/ that matches only it."""
    pattern = "/".join(Path(lesson).parts[-2:])
    run = subprocess.run([sys.executable, "-c", BUILD, folder, pattern], cwd=DOCS, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    (script,) = (DOCS.parent / "tutorials").glob(pattern)
    return Path(folder, "site", "tutorials", script.parent.name, f"{script.stem}.html")
