"""Measure speed, memory or agreement, beside a peer in the same run."""

import argparse

from refimpl.app.cli.arguments import add_commands
from refimpl.app.planning.memory_plan import MemoryPlan
from refimpl.bench.engine import context, decode, drafts, exact, experts, llamacpp, parity, restore, speculation
from refimpl.bench.kernels import attention, grouped, ladders, products
from refimpl.bench.workbench import formats, recall, record, replay, rescoring, tradeoff

BENCHMARKS = {
    "attention": attention,
    "context": context,
    "decode": decode,
    "drafts": drafts,
    "exact": exact,
    "experts": experts,
    "grouped": grouped,
    "kernels": ladders,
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
    "tradeoff": tradeoff,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_commands(parser, BENCHMARKS, "benchmark")
    parser.set_defaults(planner=MemoryPlan)


def run(args: argparse.Namespace) -> int | None:
    return BENCHMARKS[args.benchmark].run(args)
