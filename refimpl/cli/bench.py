"""Measure speed, memory or agreement, beside a peer in the same run."""

import argparse

from refimpl.bench import (
    attention,
    context,
    decode,
    exact,
    experts,
    kernels,
    llamacpp,
    parity,
    products,
    restore,
    speculation,
)
from refimpl.bench.workbench import formats, recall, record, replay, rescoring
from refimpl.cli.arguments import add_commands

BENCHMARKS = {
    "attention": attention,
    "context": context,
    "decode": decode,
    "exact": exact,
    "experts": experts,
    "kernels": kernels,
    "llamacpp": llamacpp,
    "parity": parity,
    "products": products,
    "restore": restore,
    "speculation": speculation,
    "formats": formats,
    "recall": recall,
    "record": record,
    "replay": replay,
    "rescoring": rescoring,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_commands(parser, BENCHMARKS, "benchmark")


def run(args: argparse.Namespace) -> int | None:
    return BENCHMARKS[args.benchmark].run(args)
