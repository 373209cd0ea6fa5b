"""Measure speed, memory or agreement, beside a peer in the same run."""

import argparse

from refimpl.bench import decode
from refimpl.cli.arguments import add_commands

BENCHMARKS = {
    "decode": decode,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_commands(parser, BENCHMARKS, "benchmark")


def run(args: argparse.Namespace) -> int | None:
    return BENCHMARKS[args.benchmark].run(args)
