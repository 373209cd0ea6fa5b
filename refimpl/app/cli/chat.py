"""Hold a conversation, perhaps about a long document. Type /help in it for its commands."""

import argparse
import contextlib
import sys
import textwrap
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from refimpl.app.cli.answering import note_if_cut_off, print_pieces, sampling, sampling_notes
from refimpl.app.cli.arguments import position_range
from refimpl.app.cli.banners import banner, out_of_sight, paging_summary
from refimpl.app.cli.flags import add_answering_arguments, add_engine_arguments, start_engine
from refimpl.app.serving.conversation import Conversation
from refimpl.app.serving.engine import Engine
from refimpl.app.serving.held_text import Reading
from refimpl.prompts import opening
from refimpl.support.display import note, progress_bar, residency_map
from refimpl.support.errors import KVFlashError
from refimpl.support.text_files import checked_text, decoded

HELP = """\
/save FILE        write the conversation and its cache to a snapshot
/load FILE        go on from a snapshot
/pin START:STOP   keep these token positions resident
/pool             show which chunks are resident
/quit             leave; so does Ctrl-D. Ctrl-C stops an answer
Start a message with // to send a / as its first character."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    start = parser.add_mutually_exclusive_group().add_argument
    start("--file", metavar="DOCUMENT", help="a text file to talk about")
    start("--load", metavar="SNAPSHOT", help="go on from a conversation that /save wrote")
    add_engine_arguments(parser)
    add_answering_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if sys.stdin is None:
        raise KVFlashError("standard input carries the conversation, and it is closed")
    if args.file == "-":
        raise KVFlashError("standard input carries the conversation, so --file must name a file")
    if args.load and (given := _settled_by_a_snapshot(args)):
        raise KVFlashError(f"a snapshot brings its own settings and system prompt, so --load cannot go with {given}")
    chat = Chat(args)
    with chat.engine.saving_profile():
        return _converse(chat)


def _converse(chat: "Chat") -> int:
    interactive, status = sys.stdin.isatty(), 0
    for line in _typed_lines() if interactive else _piped_lines(chat.engine):
        try:
            if (line := (line if isinstance(line, str) else decoded(line, "that line")).strip()) in ("/quit", "/exit"):
                break
            chat.handle(line)
        except KVFlashError as error:  # the conversation is whole, so it goes on
            note(f"kvflash: {error}")
            status = 0 if interactive else 2
        except KeyboardInterrupt:
            if not interactive:  # nobody is there to type the next turn, and the others were not meant to run
                raise
            note("(stopped)")
    return status


def _settled_by_a_snapshot(args: argparse.Namespace) -> str:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = parser.parse_args(["MODEL"])
    names = ["pool", "max_pool", "kv", "tau", "max_ctx", "batch", "system", "pin_system", "tree", "gate", "exact"]
    names += ["cache_type_k", "cache_type_v", "ddtree", "kvflash"]  # the original engine's
    return ", ".join(f"--{name.replace('_', '-')}" for name in names if getattr(args, name) != getattr(defaults, name))


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has its own line editing
        import readline  # noqa: F401  (importing it is what gives `input` editing and history)
    note("Ask away. /help lists the commands.")
    while True:
        try:
            yield input("> ")
        except EOFError:
            note("")
            return
        except KeyboardInterrupt:
            note("\n(Ctrl-D or /quit leaves)")


def _piped_lines(engine: Engine) -> Iterator[bytes]:
    """A program may wait for each answer before it writes the next line, so they are taken as they come."""
    most = engine.tokenizer.most_bytes(engine.max_ctx)
    while line := sys.stdin.buffer.readline(most + 1):
        if len(line) > most:
            raise KVFlashError(f"a line of standard input is too long for max_ctx, {engine.max_ctx:,} tokens")
        yield line


class Chat:
    """A conversation, and the commands that can be typed into it."""

    def __init__(self, args: argparse.Namespace) -> None:
        sampling(args, {})  # a bad flag is refused before anything loads
        self.engine = engine = start_engine(args)
        self._args = args
        if args.load:
            self.load(args.load)
            for line in (*engine.notes, *sampling_notes(args, engine.model)):
                note(f"  {line}")
            return
        document = engine.read_document(args.file) if args.file else ""
        if args.file and not document.strip():
            raise KVFlashError(f"the document {args.file} is empty")
        context = engine.open_context(len(opening(engine.tokenizer, engine.system, document, **engine.variables)))
        note(*banner(context, *engine.notes, *sampling_notes(args, context.model)))
        self.conversation = Conversation(context, args.system, document, engine.prefix_cache, engine.variables)
        if document:
            with progress_bar("reading", len(self.conversation.next_opening())) as progress:
                reading = self.conversation.prepare(progress)
            note(f"{args.file}: {_describe(reading)}")

    @cached_property
    def sampling(self) -> dict[str, Any]:
        return sampling(self._args, self.engine.model.generation)

    def handle(self, line: str) -> None:
        checked_text(line, "that line")
        if line.startswith("//") or (line and not line.startswith("/")):
            self.turn(line.removeprefix("/"))
            return
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/save", path]:
                self.conversation.save(path := _unquoted(path))
                note(f"saved {len(self.conversation.context):,} tokens to {path}")
            case ["/load", path]:
                self.load(_unquoted(path))
            case ["/pin", positions]:
                self.pin(positions)
            case ["/pool"]:
                self.show_pool()
            case ["/help"]:
                note(HELP)
            case _:
                raise KVFlashError(f"{line} is not a command, or lacks its argument; see /help")

    def turn(self, question: str) -> None:
        conversation = self.conversation
        with progress_bar("reading", len(conversation.prompt_for(question))) as progress:
            reading = conversation.ask(question, progress)
        with contextlib.closing(conversation.answer(self.engine.stops(self._args.stop), **self.sampling)) as pieces:
            print_pieces(pieces)
        note_if_cut_off(conversation.reply, conversation.context.settings.max_ctx)
        note(f"({_describe(reading)}; wrote {len(conversation.reply.tokens):,}{out_of_sight(conversation.context)})")

    def load(self, path: str) -> None:
        context = self.engine.load_context(path)
        self.conversation = Conversation(context, cache=self.engine.prefix_cache, variables=self.engine.variables)
        note(f"loaded {len(context):,} tokens from {path}, with its own settings:", *banner(context))

    def pin(self, positions: str) -> None:
        try:
            start, stop = position_range(positions)
        except argparse.ArgumentTypeError as error:
            raise KVFlashError(f"/pin {error}") from error
        self.conversation.pin(start, stop)
        note(f"pinned positions {start:,} to {stop - 1:,}")

    def show_pool(self) -> None:
        context = self.conversation.context
        table, chunk = context.page_table, context.settings.chunk
        marks = residency_map(table.chunks, table.resident(), sorted(table.pinned), mark="P")
        note(
            f"{len(context):,} tokens; each mark is {chunk} of them:  # resident  . on the host  P pinned",
            *(f"{row * 64 * chunk:>9,}  {line}" for row, line in enumerate(textwrap.wrap(marks, 64))),
            paging_summary(context.stats),
        )


def _unquoted(name: str) -> str:
    """As a file manager or a habit from the shell gives it."""
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"" else name


def _describe(reading: Reading) -> str:
    words = f"read {reading.read:,} tokens"
    if reading.cached:
        words += f" and took {reading.cached:,} from the cache"
    if reading.undone:
        words += f", after taking back {reading.undone:,} that the chat template no longer writes that way"
    return words
