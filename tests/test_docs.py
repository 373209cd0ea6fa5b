"""The manual's examples run, its reference is complete, and its figures agree with the code and with each other."""

import ast
import inspect
import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
from tiny_checkpoints import tiny

import refimpl
from refimpl import Context, PrefixCache, conformance, load_model, load_proposer
from refimpl.app.cli.main import make_parser
from refimpl.app.planning.pool_size import MAX_AUTO_POOL
from refimpl.app.server import limits
from refimpl.app.serving import prompting, reply, schemas, service
from refimpl.app.serving.sampling_defaults import MAX_TOKENS
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.conformance.answers import OPS
from refimpl.conformance.pagers.rules import RULES
from refimpl.conformance.pagers.trace_format import EVENTS
from refimpl.decoding.speculation.proposers.pool_draft import LINK_SLOWDOWN, PoolDraft
from refimpl.defaults import APPROXIMATE_POOL
from refimpl.paging.settings import LOOKAHEAD, RECENT, Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_IN = tiny("qwen3_5")
INTERNAL = ["listen", "keep_best", "host_need", "park", "resume"]  # members of `Context`
# What a page's fragments take for granted.
PRELUDE = f"""
from refimpl import *
model, ids = load_model({STAND_IN!r}), [7, 8, 9] * 99
context = Context(model)
context.feed(ids)
"""


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def section_of(page, heading):
    """The text between this heading and the next."""
    (section,) = re.findall(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", text_of(page), re.DOTALL | re.MULTILINE)
    return section


def rows_of(page, heading):
    """The cells of each row of a section's tables, less their headers."""
    rows = re.findall(r"^\| (.*)\|\n(?!\|-)", section_of(page, heading), re.MULTILINE)
    return [[cell.strip(" *") for cell in row.split("|")] for row in rows]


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
    folders = [ROOT / name for name in ("", "refimpl", "refimpl/course", "cuda_kernels", "cuda_kernels/ops")]
    assert [file for file in files if not any((folder / file).exists() for folder in folders)] == []


def test_every_link_from_the_course_to_a_heading_of_the_manual_leads_there():
    lessons = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tutorials").glob("*/*.py"))
    links = re.findall(r"/docs/(\w+\.md)#([\w-]+)\)", lessons)
    assert links and [(page, anchor) for page, anchor in links if anchor not in anchors_of(page)] == []


def test_the_readmes_table_lists_every_page():
    """The site's navigation is made from it."""
    listed = re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", text_of("../README.md"), re.MULTILINE)
    assert sorted(ROOT / page for page in listed) == PAGES[1:]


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
                if command.split()[1] in ("generate", "chat", "trace"):  # random weights seldom write a stop token
                    command += " --max-tokens 70"
                done = run(command, tmp_path)
                assert done.returncode == 0, command + done.stderr


@pytest.mark.gpu
def test_the_example_for_a_gpu():
    (code,) = [code for language, code in blocks_of("gpu.md") if language == "python"]
    assert run([sys.executable, "-c", code], ROOT).stdout.startswith("[[0.99")


def missing_from(page, names):
    quoted = " ".join(re.findall(r"`[^`\n]+`", text_of(page)))
    return [name for name in names if not re.search(rf"\b{name}\b", quoted)]


def test_the_reference_names_every_export_and_argument():
    members = [name for name in vars(Context) if not name.startswith("_") and name not in INTERNAL]
    functions = [load_model, load_proposer, Context, Context.feed, Context.generate, PrefixCache, PrefixCache.prefill]
    arguments = {name for function in functions for name in inspect.signature(function).parameters} - {"self"}
    assert missing_from("api.md", [*refimpl.__all__, *members, *arguments]) == []
    assert missing_from("conformance.md", [*EVENTS, *RULES]) == missing_from("kernel_checks.md", OPS) == []
    assert missing_from("kernel_checks.md", missing_from("conformance.md", conformance.__all__)) == []


def test_the_examples_import_only_from_the_stable_paths():
    stable = re.findall(r"`([\w.]+)`", " ".join(cells[0] for cells in rows_of("api.md", "Stable import paths")))
    code = "".join(code for page in PAGES for _, code in blocks_of(page))
    imported = set(re.findall(r"^(?:from|import) ((?:refimpl|cuda_kernels)[\w.]*)", code, re.MULTILINE))
    assert len(imported) > 3 and imported <= set(stable)


def test_the_layout_has_the_layers_of_the_import_contracts():
    contracts = tomllib.loads(text_of("../pyproject.toml"))["tool"]["importlinter"]["contracts"]
    layers = [layer for contract in contracts for layer in contract.get("layers", []) if layer != "__main__"]
    shown = [" | ".join(re.findall(r"`(\w+)[./]", cells[0])) for cells in rows_of("layout.md", "The layers")]
    assert shown[: len(layers)] == layers
    assert len(re.findall(r"^\d\. ", section_of("layout.md", "The import contracts"), re.MULTILINE)) == len(contracts)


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
    assert quoted.items() <= real.items() and {"pool", "policy", "exact", "gate", "tail", "tau"} <= quoted.keys()
    assert all(getattr(Settings, name, value) == value for name, value in quoted.items() if value is not None)


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("design.md", f"`chunk` consecutive positions ({Settings.chunk})"),
        ("design.md", f"`sinks` chunks ({Settings.sinks}), and the `tail` chunks before the newest ({Settings.tail})"),
        ("design.md", f"runs the last {LOOKAHEAD} tokens"),
        ("policies.md", f"in mid-answer the last {RECENT}"),
        ("commands.md", f"a cap of {MAX_AUTO_POOL:,} under a policy"),
        ("commands.md", f"`--max-tokens` ({MAX_TOKENS:,})"),
        ("exact.md", f"`--max-pool` ({MAX_AUTO_POOL:,})"),
        ("exact.md", f"| `Context`, under a policy | {APPROXIMATE_POOL} slots |"),
        ("exact.md", f"from 0 to {PoolDraft.max_guesses} guesses"),
        ("exact.md", f"counted as {LINK_SLOWDOWN} on the device"),
        ("server.md", f"`--max-tokens` ({MAX_TOKENS:,})"),
        ("server.md", f"| {limits.MOST_DEPTH} deep |"),
        ("server.md", f"keys included | {limits.MOST_PARTS:,} |"),
        ("server.md", f"numbers included | {limits.MOST_VALUES:,};"),
        ("server.md", f"may be ids, {limits.MOST_IDS:,} |"),
        ("server.md", f"{prompting.SPARE_CHARACTERS:,} characters, and {prompting.CHARACTERS_PER_TOKEN} more"),
        ("server.md", f"| {prompting.RENDERING_SECONDS:g} s of CPU time |"),
        ("server.md", f"with {service.MOST_PROMPT_LOGPROBS:,} logprobs"),
        ("server.md", f"{schemas.MOST_OBJECTS} objects and {schemas.MOST_VALUES:,} values"),
        ("server.md", f"{schemas.MOST_CHARACTERS:,} characters for all"),
        ("tools.md", f"first {reply.HELD_ARGUMENTS} characters"),
        ("../tutorials/paging/07_choosing_what_to_keep.py", f"{Settings.tau} by default"),
    ],
)
def test_prose_quotes_the_real_defaults(page, words):
    assert words in " ".join(text_of(page).split())


def figures(page, heading, label, nth=0):
    """The cells after the first, in a section's nth row with this label. Plain numbers become floats."""
    _, *cells = [cells for cells in rows_of(page, heading) if cells[0] == label][nth]
    return [float(cell.replace(",", "")) if re.fullmatch(r"[\d,]+(\.\d+)?", cell) else cell for cell in cells]


def test_the_readmes_headline_figures_are_those_of_their_pages():
    drafted_ms = figures("performance.md", "Exact mode", "A token, with the pool's drafts, ms")[-1]
    exact_ms = figures("performance.md", "Exact mode", "An undrafted step, ms")[-1]
    exact_gib = figures("performance.md", "Exact mode", "Device memory less the weights, GiB")[-1]
    original = figures("quantised.md", "Qwen3.6-27B in Q4_K_M", "Decoding, tokens/s: `lru`")[-1]
    original_reads = figures("quantised.md", "Qwen3.6-27B in Q4_K_M", "pool")[-1]
    decodes, reads = (figures("performance.md", "With no flags", f"{s}, tokens/s")[0] for s in ("Decoding", "Prefill"))
    mixture = figures("performance.md", "Mixtures of experts", "Qwen3.6-35B-A3B")[2]
    a_pass, a_second, _ = figures("performance.md", "On a trained model", "all")
    costs = partial(figures, "policies.md", "What each costs on a long text")
    scan, exact = ([cell.split()[0] for cell in costs(label, nth=1)] for label in ("`scan`", "full cache, and exact"))
    told, untold, first, listed = (
        [f"{count:g}" for count in figures("recall.md", "Harder questions", label)]
        for label in (
            "Instructions follow it", "The same, its start unknown", "The question comes first",
            "One reply lists all facts",
        )
    )  # fmt: skip
    attention = rows_of("performance.md", "Attention")
    ratios = [cells[n] for cells in attention if cells[0].startswith("f16") for n in (3, 6)]
    of_cudnn = [cells[-1] for cells in attention if cells[0].endswith("`f16`")]
    claims = [
        f"that answer in {exact_gib:.1f} GiB beside the weights",
        f"takes {exact_ms:.0f} ms, and a token {drafted_ms:.0f} ms",
        f"at {a_pass} tokens a pass and {a_second:.0f} tokens/s",
        f"writes {costs('`scan`', nth=2)[-1]:.0f} tokens/s, and exact mode {costs('exact')[-1]:.0f}.",
        f"{scan[0]}% of plain facts and {scan[1]}% of like needles, where exact mode finds {exact[0]}% and {exact[1]}%",
        f"decodes {decodes:.0f} tokens/s at 8K and reads {reads:,.0f}",
        f"The original decodes {original} on that card, and reads {original_reads:,.0f}",
        f"mixture decodes {mixture:.0f} under",
        f"{told[2]} of {told[0]} on SmolLM2-135M and {told[5]} on -360M. The full cache finds {told[1]} and {told[4]}",
        f"starts, `scan` finds {untold[2]} and {untold[5]}",
        f"{first[2]} of {first[0]} facts when the question came first, and {listed[2]} of {listed[0]} when",
        f"The full cache found {first[1]} and {listed[1]}, and exact mode {first[3]} and {listed[3]}",
        f"takes {min(ratios, key=float)} to {max(ratios, key=float)} of the time",
        f"takes {min(of_cudnn)} to {max(of_cudnn)} of cuDNN's",
    ]
    readme = " ".join(text_of("../README.md").split())
    assert [claim for claim in claims if claim not in readme] == []


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text_of("testing.md")) if f"def {name}(" not in sources] == []
