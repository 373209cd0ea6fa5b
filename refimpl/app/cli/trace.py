"""Answer one prompt and write down every move of the pager, or turn such a trace into a page to step through."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from refimpl.app.cli import generate
from refimpl.checkpoints.gguf.files import is_gguf
from refimpl.context import Context
from refimpl.support.display import note
from refimpl.support.errors import KVFlashError, user_path
from refimpl.support.output_files import Kind


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With a trace in place of MODEL, --html draws it and nothing is run."
    add = parser.add_argument_group("the trace").add_argument
    add("--out", metavar="FILE", help="where to write it, as JSON Lines")
    add("--html", nargs="?", const="", metavar="PAGE", help="draw it too (default: the trace's name, ending in .html)")
    add("--digests", action="store_true", help="hash each chunk's bytes as it moves")
    add("--no-text", action="store_true", help="leave out the chunks' text")
    generate.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from refimpl.conformance.pagers.trace_writer import TRACE  # here, as its package imports Hypothesis, which is slow

    is_file = os.path.isfile(user_path(args.model))
    if args.model == "-" or args.model.endswith(".jsonl") or (is_file and not is_gguf(args.model)):
        if args.html is None or (args.html and args.out) or args.prompt or args.prompt_file:
            raise KVFlashError(f"{args.model} is no model; to draw it as a trace, give only --html [PAGE]")
        return _draw(args, user_path(args.model), _page(args.html or args.out or _beside(args.model)))
    if not (args.out or args.html):
        raise KVFlashError("say where the trace goes, with --out FILE, --html PAGE or both")

    if args.out and args.prompt_file and user_path(args.out).resolve() == user_path(args.prompt_file).resolve():
        raise KVFlashError(f"{args.out} is an input too, and would be overwritten; choose another name")
    page = None if args.html is None else _page(args.html or _beside(args.out))
    with TemporaryDirectory() as scratch:
        keep = args.out and (page is None or page.resolve() != user_path(args.out).resolve())
        trace = _output(args.out, TRACE) if keep else Path(scratch, "trace.jsonl")
        _record(args, trace)
        return _draw(args, trace, page) if page else 0


def _record(args: argparse.Namespace, trace: Path) -> None:
    from refimpl.conformance import tracing

    with ExitStack() as stack:

        def watch(context: Context) -> None:
            stack.enter_context(tracing(context, trace, digests=args.digests, text=not args.no_text))
            if args.out and trace == user_path(args.out):
                note(f"tracing to {trace}")  # now, as it is kept even if the run is interrupted

        generate.run(args, watch)


def _draw(args: argparse.Namespace, trace: Path, page: Path) -> int:
    from refimpl.conformance.pagers.trace_page import write_page

    broken = write_page(str(trace), page, text=not args.no_text)
    note(f"wrote the page {page}" + (f", which ends where {broken}" if broken else ""))
    return 1 if broken else 0


def _page(name: str) -> Path:
    from refimpl.conformance.pagers.trace_page import PAGE

    if name.endswith(".jsonl"):
        raise KVFlashError(f"{name} is a trace's name, and a page would go there; give one that ends in .html")
    return _output(name, PAGE)


def _beside(trace: str) -> str:
    if trace == "-":
        raise KVFlashError("give --html the page's name")
    return os.path.splitext(trace)[0] + ".html"


def _output(name: str, kind: Kind) -> Path:
    if name == "-":
        raise KVFlashError("standard output is for the answer; give the trace a file's name")
    kind.check_writable(name)
    return user_path(name)
