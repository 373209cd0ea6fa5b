"""The groups of flags that several commands share."""

import argparse
from typing import Any

from refimpl.cli.arguments import memory_size, natural, pool_request, position_range, positive
from refimpl.decoding.proposers.dflash import CONTEXT_CAP
from refimpl.decoding.sampling import Sampler
from refimpl.ops.formats import FORMATS
from refimpl.paging.sizing import MAX_AUTO_POOL
from refimpl.prefix_cache import DEFAULT_CAP


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes a usable GPU (default: auto)"
    )


def add_pool_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder, or its Hugging Face id")
    add_device_argument(parser)
    add = parser.add_argument_group("the pool").add_argument
    add("--pool", "--kvflash", type=pool_request, default="auto", help="slots, auto or full (default: auto)")
    add("--max-pool", type=positive, default=MAX_AUTO_POOL, help="the most that auto takes (default: %(default)s)")
    add("--policy", "--kvflash-policy", help="lru, qk, drafter, scan or file.py:Class (default: scan)")
    add("--drafter", "--prefill-drafter", metavar="MODEL", help="a small model; makes drafter the default policy")
    add("--kv", choices=FORMATS, help="the KV format (default: f32 on the CPU, f16 on a GPU)")
    add("--tau", "--kvflash-tau", type=positive, default=64, help="the fewest tokens between reselects (default: 64)")
    add("--max-ctx", type=positive, help="the longest text, in tokens (default: the model's limit)")
    add("--batch", type=positive, help="chunks that prefill runs at once (default: 1 on the CPU, 16 on a GPU)")
    parser.set_defaults(compress=None, speculate=None)  # for the commands that lack these flags


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """Everything that `generate` and `chat` have in common."""
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    add_pool_arguments(parser)

    add = parser.add_argument_group("keeping text").add_argument
    pin_help = "keep these token positions resident; may be repeated"
    add("--pin", type=position_range, action="append", default=[], metavar="START:STOP", help=pin_help)
    add("--pin-system", action="store_true", help="keep the system prompt resident")
    add("--cache-dir", metavar="FOLDER", help="keep prompts' beginnings here, and read them only once")
    add("--cache-size", type=memory_size, default=DEFAULT_CAP, metavar="SIZE", help="that folder's cap (default: 8GiB)")

    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=natural, default=256, help="the longest answer (default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="0 always takes the likeliest token (default: 0)")
    add("--top-k", type=positive, help="sample from only this many of the likeliest tokens")
    add("--top-p", type=float, default=1.0, help="sample from the fewest tokens that hold this much probability")
    add("--seed", type=natural, help="makes sampling repeatable (default: a new one each run)")

    add = parser.add_argument_group("speculation").add_argument
    add("--speculate", metavar="PROPOSER", help="ngram, a smaller model with the same tokenizer, or a DFlash drafter")
    add("--tree", type=positive, metavar="BUDGET", help="verify a tree of this many guesses, not a chain")
    add("--gate", choices=["ema", "entropy", "none"], default="ema", help="stops it if it does not pay (default: ema)")
    add("--context-cap", type=positive, default=CONTEXT_CAP, help="positions that DFlash reads (default: %(default)s)")


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Checked arguments for `Context.generate`, with the seed settled so that it can be reported."""
    sampler = Sampler(args.temperature, args.top_k, args.top_p, args.seed)
    return {"max_tokens": args.max_tokens, **vars(sampler)}


def policy_name(args: argparse.Namespace) -> str:
    return args.policy or ("drafter" if args.drafter and args.compress is None else "scan")
