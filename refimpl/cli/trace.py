"""Answer one prompt and write down every move of the pager, or turn such a trace into a page to step through."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from refimpl.cli import generate
from refimpl.context import Context
from refimpl.display import note
from refimpl.errors import KVFlashError, user_path

MODEL_FILES = ["*.json", "*.safetensors", "*.jinja"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With a trace in place of MODEL, --html draws it and nothing is run."
    add = parser.add_argument_group("the trace").add_argument
    add("--out", metavar="FILE", help="where to write it, as JSON Lines")
    add("--html", nargs="?", const="", metavar="PAGE", help="draw it too (default: the trace's name, ending in .html)")
    add("--digests", action="store_true", help="hash each chunk's bytes as it moves")
    add("--no-text", action="store_true", help="leave out the chunks' text")
    generate.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.model == "-" or os.path.isfile(user_path(args.model)) or args.model.endswith(".jsonl"):
        if args.html is None or (args.html and args.out) or args.prompt or args.prompt_file:
            raise KVFlashError(f"{args.model} is no model's folder; to draw it as a trace, give only --html [PAGE]")
        return _draw(args, user_path(args.model), _page(args.html or args.out or _beside(args.model), [args.model]))
    if not (args.out or args.html):
        raise KVFlashError("say where the trace goes, with --out FILE, --html PAGE or both")

    models_own = [str(path) for kind in MODEL_FILES for path in user_path(args.model).glob(kind)]
    inputs = [args.prompt_file, *models_own]
    page = None if args.html is None else _page(args.html or _beside(args.out), inputs)
    with TemporaryDirectory() as scratch:
        keep = args.out and (page is None or page.resolve() != user_path(args.out).resolve())
        trace = _output(args.out, inputs) if keep else Path(scratch, "trace.jsonl")
        _record(args, trace)
        return _draw(args, trace, page) if page else 0


def _record(args: argparse.Namespace, trace: Path) -> None:
    from refimpl.conformance import tracing  # Hypothesis is slow to import, and other commands do not need it

    with ExitStack() as stack:

        def watch(context: Context) -> None:
            stack.enter_context(tracing(context, trace, digests=args.digests, text=not args.no_text))
            if args.out and trace == user_path(args.out):
                note(f"tracing to {trace}")  # now, as it is kept even if the run is interrupted

        generate.run(args, watch)


def _draw(args: argparse.Namespace, trace: Path, page: Path) -> int:
    from refimpl.conformance.trace_page import write_page

    broken = write_page(str(trace), page, text=not args.no_text)
    note(f"wrote the page {page}" + (f", which ends where {broken}" if broken else ""))
    return 1 if broken else 0


def _page(name: str, inputs: list[str | None]) -> Path:
    path = _output(name, inputs)
    if path.suffix == ".jsonl":
        raise KVFlashError(f"{name} is a trace's name, and a page would go there; give one that ends in .html")
    return path


def _beside(trace: str) -> str:
    if trace == "-":
        raise KVFlashError("give --html the page's name")
    return os.path.splitext(trace)[0] + ".html"


def _output(name: str, inputs: list[str | None]) -> Path:
    """Checked now, so that a bad one is refused before the run and not after it."""
    path = user_path(name)
    if name == "-":
        raise KVFlashError("standard output is for the answer; give the trace a file's name")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise KVFlashError(f"cannot write {name}: it is a folder, or its own folder is missing or read-only")
    for other in filter(None, inputs):
        if os.path.exists(path) and os.path.exists(user_path(other)) and path.samefile(user_path(other)):
            raise KVFlashError(f"{name} is an input too, and would be overwritten; choose another name")
    return path
