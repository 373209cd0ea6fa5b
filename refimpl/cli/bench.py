"""Measure speed, memory or agreement, beside a peer in the same run."""

import argparse

from refimpl.bench import attention, context, decode, kernels, parity, restore, speculation
from refimpl.bench.workbench import recall, record, replay, rescoring
from refimpl.cli.arguments import add_commands

BENCHMARKS = {
    "attention": attention,
    "context": context,
    "decode": decode,
    "kernels": kernels,
    "parity": parity,
    "restore": restore,
    "speculation": speculation,
    "recall": recall,
    "record": record,
    "replay": replay,
    "rescoring": rescoring,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_commands(parser, BENCHMARKS, "benchmark")


def run(args: argparse.Namespace) -> int | None:
    return BENCHMARKS[args.benchmark].run(args)
