"""argparse, made to fail in one line, and the argument types that commands share."""

import argparse
from collections.abc import Mapping
from types import ModuleType
from typing import NoReturn

from refimpl.errors import KVFlashError
from refimpl.paging.sizing import PoolRequest


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise KVFlashError(f"{message} (see `{self.prog} --help`)")


def add_commands(parser: argparse.ArgumentParser, commands: Mapping[str, ModuleType], dest: str) -> None:
    """The first line of each module's docstring is its help."""
    subparsers = parser.add_subparsers(dest=dest, required=True, metavar=dest.upper())
    for name, module in commands.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=summary))


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 0, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def pool_request(text: str) -> PoolRequest:
    if text == "auto":
        return "auto"
    if text == "full":
        return "full"
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive number of slots, auto or full, not {text!r}")
    return int(text)
