"""The entry point: text goes to standard output, the rest to standard error, and bad input gives one line."""

import argparse
import io
import logging
import os
import sys
from importlib import import_module

from refimpl.support.display import note
from refimpl.support.errors import KVFlashError
from refimpl.support.interrupts import uninterrupted

COMMANDS = ["demo", "generate", "chat", "serve", "plan", "bench", "trace", "check"]  # each is a module beside this one

FAILED, BAD_INPUT = 1, 2
INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for those signals


class _LogLine(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"kvflash: {'warning: ' * (record.levelno >= logging.WARNING)}{record.getMessage()}")


def make_parser() -> argparse.ArgumentParser:
    """Nearly all imports happen here, where `main` catches a Ctrl-C. NumPy would turn one into an ImportError."""
    with uninterrupted():
        from refimpl.app.cli.arguments import Parser, add_commands

        commands = {name: import_module(f"refimpl.app.cli.{name}") for name in COMMANDS}
    parser = Parser(prog="kvflash", description="Run a language model whose KV cache lives in a fixed pool.")
    add_commands(parser, commands, "command")
    return parser


def main(argv: list[str] | None = None) -> int:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its retries and hints would bury our one line
    logging.basicConfig(handlers=[_LogLine()])
    logging.getLogger("kvflash").setLevel(logging.INFO)
    logging.getLogger("bs4").setLevel(logging.ERROR)  # a file that it cannot decode gets our one line
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the locale's encoding cannot
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        args = make_parser().parse_args(argv)
        status = import_module(f"refimpl.app.cli.{args.command}").run(args)
        sys.stdout.flush()
        return status or 0
    except KVFlashError as error:
        note(" ".join(["kvflash:", *str(error).split()]))
        return BAD_INPUT
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except OSError as error:  # a closed pipe or a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains once more as it exits
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        note(f"kvflash: {error}")
        return FAILED
