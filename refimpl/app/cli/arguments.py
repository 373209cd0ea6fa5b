"""argparse, made to fail in one line, and the argument types that commands share."""

import argparse
import re
from collections.abc import Mapping
from types import ModuleType
from typing import NoReturn

from refimpl.app.planning.pool_size import PoolRequest
from refimpl.support.errors import KVFlashError

UNITS = {"b": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}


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


def memory_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]+)", text.lower())
    if not match or match[2] not in UNITS or (size := int(float(match[1]) * UNITS[match[2]])) == 0:
        raise argparse.ArgumentTypeError(f"expected a size with its unit, such as 24GiB or 80GB, not {text!r}")
    return size


def position_range(text: str) -> tuple[int, int]:
    start, _, stop = text.partition(":")
    if not (start.isdecimal() and stop.isdecimal() and int(start) < int(stop)):
        raise argparse.ArgumentTypeError(f"expected token positions START:STOP with START below STOP, not {text!r}")
    return int(start), int(stop)
