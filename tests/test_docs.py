"""The manual's examples run, and its reference is complete."""

import ast
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_checkpoints import tiny

import refimpl
from refimpl import Context, PrefixCache, conformance, load_model, load_proposer
from refimpl.app.cli.main import make_parser
from refimpl.app.planning.pool_size import MAX_AUTO_POOL
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.conformance.answers import OPS
from refimpl.conformance.pagers.rules import RULES
from refimpl.conformance.pagers.trace_format import EVENTS
from refimpl.paging.settings import LOOKAHEAD, RECENT, Settings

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


def commands_of(page):
    return [command for language, code in blocks_of(page) if language == "sh" for command in commands_in(code)]


def runs_something(page):
    scripts = [code for language, code in blocks_of(page) if language in ("python", "console") and '"cuda"' not in code]
    return scripts or any(" bench " not in command for command in commands_of(page))


def each_page(wanted=bool):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page()
def test_every_link_and_source_file_that_a_page_names_exists(page):
    links = [link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", text_of(page))]
    files = re.findall(r"`((?:[a-z_0-9]+/)+[a-z_0-9]+\.py)`", text_of(page))
    assert links or files, "a page should lead somewhere"
    for path, _, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"
    folders = [ROOT, ROOT / "refimpl", ROOT / "cuda_kernels", ROOT / "cuda_kernels" / "ops"]
    assert [file for file in files if not any((folder / file).exists() for folder in folders)] == []


@each_page(commands_of)
def test_every_command_has_real_flags(page):
    for command in commands_of(page):
        assert make_parser().parse_args(shlex.split(command, comments=True)[1:]).command


@pytest.mark.real_model
@each_page(runs_something)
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
    members = [
        name for name in vars(Context) if not name.startswith("_") and name not in ("listen", "keep_best")
    ]  # internal
    functions = [load_model, load_proposer, Context, Context.feed, Context.generate, PrefixCache, PrefixCache.prefill]
    arguments = {name for function in functions for name in inspect.signature(function).parameters} - {"self"}
    assert missing_from("api.md", [*refimpl.__all__, *members, *arguments]) == []
    assert missing_from("conformance.md", [*conformance.__all__, *EVENTS, *RULES, *OPS]) == []


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def test_the_signatures_that_the_reference_quotes_have_the_real_defaults():
    owners, compared = [refimpl, Context, PrefixCache, Tokenizer], 0
    for name, arguments in re.findall(r"`(?:\w+\.)?(\w+)\(([^`]*=[^`]*)\)`", text_of("api.md")):
        if function := next((getattr(owner, name) for owner in owners if hasattr(owner, name)), None):
            quoted = defaults_of(eval(f"lambda {arguments}: None"))
            assert quoted.items() <= defaults_of(function).items(), name
            compared += 1
    assert compared >= 8


def test_the_table_of_arguments_has_the_real_defaults():
    real, quoted = defaults_of(Context), {}
    for names, values in re.findall(r"^\| ((?:`\w+`(?:, )?)+) \| ([\d`][^|]*) \|", text_of("api.md"), re.MULTILINE):
        if (names := re.findall(r"\w+", names))[0] in real:
            quoted |= zip(names, ast.literal_eval(f"[{values.replace('`', '')}]"), strict=True)
    assert quoted.items() <= real.items() and {"pool", "policy", "tail", "tau"} <= quoted.keys()
    assert all(getattr(Settings, name, value) == value for name, value in quoted.items())


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("design.md", f"`chunk` consecutive positions ({Settings.chunk})"),
        ("design.md", f"`sinks` chunks ({Settings.sinks}), and the `tail` chunks before the newest ({Settings.tail})"),
        ("design.md", f"runs the last {LOOKAHEAD} tokens"),
        ("policies.md", f"in mid-answer the last {RECENT}"),
        ("commands.md", f"`--max-pool` ({MAX_AUTO_POOL:,})"),
        ("../tutorials/paging/07_choosing_what_to_keep.py", f"{Settings.tau} by default"),
    ],
)
def test_prose_quotes_the_real_defaults(page, words):
    assert words in " ".join(text_of(page).split())


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text_of("testing.md")) if f"def {name}(" not in sources] == []
