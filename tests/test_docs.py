"""The manual's examples run, and its reference is complete."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import tiny

import refimpl
from refimpl import Context, PrefixCache, conformance, load_model, load_proposer
from refimpl.cli.main import make_parser
from refimpl.conformance.answers import OPS
from refimpl.conformance.rules import RULES
from refimpl.conformance.trace_format import EVENTS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_IN = tiny("qwen3_5")
# What a page's fragments take for granted.
PRELUDE = f"""
from refimpl import *
model, ids = load_model({STAND_IN!r}), [7, 8, 9] * 99
context = Context(model)
context.feed(ids)
"""


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks_of(page):
    """(language, code) for each, with continued lines joined."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)
    return [(language, code.replace("\\\n", "") if language == "sh" else code) for language, code in blocks]


def commands_in(code):
    return [line for line in code.splitlines() if line.startswith("kvflash ")]


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "input": "", "capture_output": True, "text": True}
    return subprocess.run(command, shell=isinstance(command, str), **options)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_real_flags(page):
    for language, code in blocks_of(page):
        for command in commands_in(code) if language == "sh" else []:
            assert make_parser().parse_args(shlex.split(command, comments=True)[1:]).command


@pytest.mark.real_model
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    """In order, in one folder. Commands get a tiny model. Benchmarks take too long, and have tests of their own."""
    for name in ("book.txt", "report.txt", "draft.txt"):
        (tmp_path / name).write_text("The lease was signed on a Tuesday. " * 30)
    for language, code in blocks_of(page):
        if named := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            (tmp_path / named[1]).write_text(code)
        elif language == "python" and '"cuda"' not in code:
            done = run([sys.executable, "-c", PRELUDE + code], tmp_path)
            assert done.returncode == 0, code + done.stderr
        elif language == "console":
            for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", code, re.MULTILINE):
                assert run(command, tmp_path).stdout == output
        elif language == "sh":
            for command in [command for command in commands_in(code) if " bench " not in command]:
                command = re.sub(r"MODEL|SMALL|HuggingFaceTB/\S+", shlex.quote(STAND_IN), command).replace("~", ".")
                done = run(command, tmp_path)
                assert done.returncode == 0, command + done.stderr


@pytest.mark.gpu
def test_the_example_for_a_gpu():
    (code,) = [code for language, code in blocks_of("kernels.md") if language == "python"]
    assert run([sys.executable, "-c", code], ROOT).stdout.startswith("[[0.99")


def missing_from(page, names):
    quoted = " ".join(re.findall(r"`[^`\n]+`", text_of(page)))
    return [name for name in names if not re.search(rf"\b{name}\b", quoted)]


def test_the_reference_names_every_export_and_argument():
    members = [name for name in vars(Context) if not name.startswith("_") and name != "rewind"]  # which is chat's own
    functions = [load_model, load_proposer, Context, Context.feed, Context.generate, PrefixCache, PrefixCache.prefill]
    arguments = {name for function in functions for name in inspect.signature(function).parameters} - {"self"}
    assert missing_from("api.md", [*refimpl.__all__, *members, *arguments]) == []
    assert missing_from("conformance.md", [*conformance.__all__, *EVENTS, *RULES, *OPS]) == []


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text_of("testing.md")) if f"def {name}(" not in sources] == []
