"""Building a few lessons' pages, for the tests that open them in a browser."""

import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
BUILD = "import pathlib, sys, build_site; build_site.build_site(pathlib.Path(sys.argv[1]), sys.argv[2:])"


def site_with(folder, *patterns):
    """The folder of a site that has the manual, and the lessons that match these patterns."""
    run = subprocess.run([sys.executable, "-c", BUILD, folder, *patterns], cwd=DOCS, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return Path(folder, "site")
