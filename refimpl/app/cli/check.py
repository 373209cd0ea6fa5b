"""Check another engine: its trace against the paging rules, or its kernels' outputs against test vectors."""

import argparse
import os

from refimpl.support.errors import KVFlashError, user_path

VALID, WRONG = 0, 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if it is right, 1 if it is wrong, and 2 if it cannot be read."
    add = parser.add_argument
    add("path", nargs="?", metavar="TRACE|VECTORS", help="a trace (- is standard input), or a folder of vectors")
    add("outputs", nargs="?", metavar="OUTPUTS", help="the folder of your outputs (default: VECTORS/outputs)")
    add = parser.add_argument_group("vectors").add_argument
    add("--write-vectors", metavar="FOLDER", help="write the inputs, their answers and their tolerances")
    add("--only", nargs="+", metavar="NAME", help="check the vectors whose names start so, such as attention or q8_0")
    add("--skip", nargs="+", metavar="NAME", help="leave out those whose names start so")
    add("--precision", choices=["f32", "f16", "bf16"], help="of your arithmetic; it sets the tolerance (default: f32)")
    add("--no-same-bits", action="store_true", help="let the last bits depend on where a chunk lies")


def run(args: argparse.Namespace) -> int:
    # Imported late: Hypothesis is slow to import, and other commands do not need it.
    from refimpl.conformance import BrokenRule, check_trace
    from refimpl.conformance.kernels.vectors import write_vectors

    if bool(args.path) == bool(args.write_vectors):
        raise KVFlashError("give either a trace, a folder of vectors, or --write-vectors FOLDER, before other flags")
    if args.path and os.path.isdir(user_path(args.path)):
        return _check_outputs(args)
    if args.outputs or args.only or args.skip or args.precision or args.no_same_bits:
        raise KVFlashError("OUTPUTS and the flags for vectors go with an existing folder of vectors")
    if args.write_vectors:
        folder = user_path(args.write_vectors)
        print(f"wrote {write_vectors(folder)} vectors to {folder}; put your outputs in {folder / 'outputs'}")
        return VALID
    try:
        print(f"valid: {check_trace(args.path):,} events follow the paging rules")
    except BrokenRule as broken:
        print(broken)
        return WRONG
    return VALID


def _check_outputs(args: argparse.Namespace) -> int:
    from refimpl.conformance.kernels.vectors import check_outputs

    folder = user_path(args.path)
    outputs = user_path(args.outputs) if args.outputs else folder / "outputs"
    choices = args.only or [], args.skip or [], args.precision or "f32", not args.no_same_bits
    verdicts = list(check_outputs(folder, outputs, *choices))
    for name, passed, remark in verdicts:
        print(f"{'ok   ' if passed else 'WRONG'} {name}: {remark}")
    right = sum(verdict.passed for verdict in verdicts)
    print(f"{right} of {len(verdicts)} are right")
    return VALID if right == len(verdicts) else WRONG
