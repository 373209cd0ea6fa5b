"""Hold a conversation, perhaps about a long document. Type /help in it for its commands."""

import argparse
import contextlib
import sys
import textwrap
from collections.abc import Iterator

from refimpl.cli.arguments import position_range
from refimpl.cli.engine import Engine, banner, note_if_cut_off, paging_summary
from refimpl.cli.flags import add_engine_arguments, sampling
from refimpl.conversation import Conversation, Reading, opening
from refimpl.display import note, progress_bar, residency_map
from refimpl.errors import KVFlashError
from refimpl.text_files import checked_text, read_text

HELP = """\
/save FILE        write the conversation and its cache to a snapshot
/load FILE        go on from a snapshot
/pin START:STOP   keep these token positions resident
/pool             show which chunks are resident
/quit             leave; so does Ctrl-D. Ctrl-C stops an answer
Start a message with // to send a / as its first character."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    start = parser.add_mutually_exclusive_group().add_argument
    start("--file", metavar="DOCUMENT", help="a UTF-8 or UTF-16 text file to talk about")
    start("--load", metavar="SNAPSHOT", help="go on from a conversation that /save wrote")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if sys.stdin is None:
        raise KVFlashError("standard input carries the conversation, and it is closed")
    if args.file == "-":
        raise KVFlashError("standard input carries the conversation, so --file must name a file")
    if args.load and (given := _settled_by_a_snapshot(args)):
        raise KVFlashError(f"a snapshot brings its own settings and system prompt, so --load cannot go with {given}")
    document = read_text(args.file) if args.file else ""
    if args.file and not document.strip():
        raise KVFlashError(f"the document {args.file} is empty")
    chat, interactive, status = Chat(args, document), sys.stdin.isatty(), 0
    for line in _typed_lines() if interactive else _piped_lines():
        if line in ("/quit", "/exit"):
            break
        try:
            chat.handle(line)
        except KVFlashError as error:  # the conversation is whole, so it goes on
            note(f"kvflash: {error}")
            status = 0 if interactive else 2
        except KeyboardInterrupt:
            note("(stopped)")
    return status


def _settled_by_a_snapshot(args: argparse.Namespace) -> str:
    parser = argparse.ArgumentParser()
    add_engine_arguments(parser)
    names = "pool", "max_pool", "kv", "tau", "max_ctx", "batch", "system", "pin_system", "tree", "gate"
    return ", ".join(f"--{name.replace('_', '-')}" for name in names if getattr(args, name) != parser.get_default(name))


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has its own line editing
        import readline  # noqa: F401  (importing it is what gives `input` editing and history)
    note("Ask away. /help lists the commands.")
    while True:
        try:
            yield input("> ").strip()
        except EOFError:
            note("")
            return
        except KeyboardInterrupt:
            note("\n(Ctrl-D or /quit leaves)")


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield line.decode("utf-8-sig", errors="surrogateescape").strip()


class Chat:
    def __init__(self, args: argparse.Namespace, document: str) -> None:
        self.sampling, self.engine = sampling(args), Engine(args)
        if args.load:
            self.load(args.load)
            return
        context = self.engine.open_context(len(opening(self.engine.tokenizer, self.engine.system, document)))
        self.conversation = Conversation(context, args.system, document, self.engine.prefix_cache)
        if document:
            with progress_bar("reading", len(self.conversation.next_opening())) as progress:
                reading = self.conversation.prepare(progress)
            note(f"{args.file}: {_describe(reading)}")

    def handle(self, line: str) -> None:
        if "\0" in checked_text(line, "that line"):
            raise KVFlashError("the encoding of that line is not UTF-8")
        if line.startswith("//") or (line and not line.startswith("/")):
            self.turn(line.removeprefix("/"))
            return
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/save", path]:
                self.conversation.save(path)
                note(f"saved {len(self.conversation.context):,} tokens to {path}")
            case ["/load", path]:
                self.load(path)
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
        asked = len(conversation.context)
        try:
            with contextlib.closing(conversation.answer(**self.sampling)) as pieces:
                for piece in pieces:
                    print(piece, end="", flush=True)
        finally:
            print(flush=True)
        note(f"({_describe(reading)}; wrote {len(conversation.context) - asked:,})")
        note_if_cut_off(conversation.context)

    def load(self, path: str) -> None:
        self.conversation = Conversation(self.engine.load_context(path), cache=self.engine.prefix_cache)
        context = self.conversation.context
        note(f"loaded {len(context):,} tokens from {path}, with its own settings:", *banner(context))

    def pin(self, positions: str) -> None:
        try:
            start, stop = position_range(positions)
        except argparse.ArgumentTypeError as error:
            raise KVFlashError(f"/pin {error}") from error
        self.conversation.context.pin(start, stop)
        note(f"pinned positions {start:,} to {stop - 1:,}")

    def show_pool(self) -> None:
        context = self.conversation.context
        table, chunk = context.sequence.table, context.settings.chunk
        marks = residency_map(table.chunks, table.resident(), sorted(table.pinned), mark="P")
        note(
            f"{len(context):,} tokens; each mark is {chunk} of them:  # resident  . on the host  P pinned",
            *(f"{row * 64 * chunk:>9,}  {line}" for row, line in enumerate(textwrap.wrap(marks, 64))),
            paging_summary(context.stats),
        )


def _describe(reading: Reading) -> str:
    words = f"read {reading.read:,} tokens"
    if reading.cached:
        words += f" and took {reading.cached:,} from the cache"
    if reading.undone:
        words += f", after taking back {reading.undone:,} that the chat template no longer writes that way"
    return words
