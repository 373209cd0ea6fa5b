"""The entry point: text goes to standard output, the rest to standard error, and bad input gives one line."""

import io
import logging
import os
import sys

from refimpl.cli import bench, chat, check, demo, generate, plan, trace
from refimpl.cli.arguments import Parser, add_commands
from refimpl.errors import KVFlashError

COMMANDS = {
    "demo": demo,
    "generate": generate,
    "chat": chat,
    "plan": plan,
    "bench": bench,
    "trace": trace,
    "check": check,
}

FAILED, BAD_INPUT = 1, 2
INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for those signals


def make_parser() -> Parser:
    parser = Parser(prog="kvflash", description="Run a language model whose KV cache lives in a fixed pool.")
    add_commands(parser, COMMANDS, "command")
    return parser


def main(argv: list[str] | None = None) -> int:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its retries and hints would bury our one line
    logging.basicConfig(format="kvflash: warning: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what the locale's encoding cannot
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        args = make_parser().parse_args(argv)
        status = COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return status or 0
    except KVFlashError as error:
        print("kvflash:", *str(error).split(), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except OSError as error:  # a closed pipe or a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains once more as it exits
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        print(f"kvflash: {error}", file=sys.stderr)
        return FAILED
