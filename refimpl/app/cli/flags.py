"""The groups of flags that several commands share."""

import argparse
from dataclasses import fields

from refimpl.app.cli import original
from refimpl.app.cli.arguments import memory_size, natural, pool_request, position_range, positive
from refimpl.app.cli.original import from_environment
from refimpl.app.planning.pool_size import MAX_AUTO_POOL
from refimpl.app.serving.engine import Engine, EngineOptions
from refimpl.app.serving.sampling_defaults import MAX_TOKENS
from refimpl.decoding.speculation.proposers.dflash import CONTEXT_CAP
from refimpl.decoding.speculation.proposers.load import NAMED
from refimpl.ops.formats.kv import FORMATS
from refimpl.policies.compression import checked_ratio
from refimpl.prefix_cache import DEFAULT_CAP
from refimpl.support.errors import KVFlashError
from refimpl.support.text_files import checked_text


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes a usable GPU (default: auto)"
    )


def add_precise_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precise", action="store_true", help="do not round prefill's activations to 16 bits on a GPU; it is slower"
    )


def add_pool_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a Hugging Face id, a .gguf file or owner/repo:QUANT")
    add_device_argument(parser)
    add = parser.add_argument_group("the pool").add_argument
    add("--pool", type=pool_request, help="slots, full, or auto: the full cache if it fits (default: auto)")
    original_pool = from_environment("KVFLASH", pool_request)
    add("--kvflash", **original_pool, metavar="POOL", help="the original's: this pool, and a policy that evicts")
    max_pool = from_environment("KVFLASH_MAX_POOL", positive)
    add("--max-pool", **max_pool, help=f"the most that auto takes (default: no limit; {MAX_AUTO_POOL} under a policy)")
    policy_help = "trade answers for speed: lru, qk, drafter, scan or file.py:Class (default: none, so exact)"
    add("--policy", "--kvflash-policy", **from_environment("KVFLASH_POLICY", str), help=policy_help)
    drafter_help = "a small model, or auto to look beside MODEL; makes drafter the default policy"
    add("--drafter", "--prefill-drafter", metavar="MODEL", help=drafter_help)
    exact_help = "give the full cache's answer, by streaming absent chunks (default: unless a policy is named)"
    add("--exact", action=argparse.BooleanOptionalAction, help=exact_help)
    add("--kv", choices=FORMATS, help="the KV format (default: f32 on the CPU, f16 on a GPU)")
    add("--cache-type-k", choices=FORMATS, help="the same")
    add("--cache-type-v", choices=FORMATS, help="the same; keys and values have one format")
    tau = from_environment("KVFLASH_TAU", positive, 64)
    add("--tau", "--kvflash-tau", **tau, help="the fewest tokens between reselects (default: %(default)s)")
    add("--max-ctx", type=positive, help="the longest text, in tokens (default: the model's limit)")
    add("--batch", type=positive, help="chunks that prefill runs at once (default: 1 on the CPU, 16 on a GPU)")
    add("--chunk", type=original.chunks_in, dest="batch", metavar="TOKENS", help="the same, in tokens")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """Everything that `generate`, `chat` and `serve` have in common."""
    add_pool_arguments(parser)
    add_precise_argument(parser)
    think_help = "tell the chat template whether the model should reason first (default: as the template has it)"
    parser.add_argument("--think", action=argparse.BooleanOptionalAction, help=think_help)

    pin_help = "keep the system prompt and the tools resident (default: under a named policy)"
    parser.add_argument("--pin-system", action=argparse.BooleanOptionalAction, help=pin_help)

    add = parser.add_argument_group("the prefix cache").add_argument
    add("--cache-dir", "--kv-cache-dir", metavar="FOLDER", help="keep prompts' beginnings here, and read them once")
    add("--cache-size", type=memory_size, default=DEFAULT_CAP, metavar="SIZE", help="that folder's cap (default: 8GiB)")
    add("--kv-cache-budget", type=original.mebibytes, dest="cache_size", metavar="MIB", help="the same, in MiB")

    add = parser.add_argument_group("a mixture of experts").add_argument
    add("--gpu-memory", type=memory_size, metavar="SIZE", help="the most to use; other experts stay in host memory")
    add("--spark-vram", type=original.gibibytes, dest="gpu_memory", metavar="GIB", help="the same, in GiB")
    add("--spark", action="store_true", help="the same, with all that is free unless a size is given")
    add("--expert-profile", metavar="FILE", help="keep on the GPU the experts that are busiest in this profile")
    add("--save-expert-profile", metavar="FILE", help="at the end, write the counts of this run and of that profile")

    add = parser.add_argument_group("speculation").add_argument
    proposers = "ngram, pool, a smaller model of the same tokenizer, DFlash, or none"
    add("--speculate", "--draft", metavar="PROPOSER", help=proposers)
    add("--tree", "--ddtree-budget", type=positive, metavar="BUDGET", help="verify a tree of so many guesses")
    add("--ddtree", action="store_true", help=f"the same, with a budget of {original.TREE_BUDGET} unless one is given")
    gate_help = "stops it if it does not pay (default: auto, which is ema, or none for the pool's own drafts)"
    add("--gate", choices=["auto", "ema", "entropy", "none"], default="auto", help=gate_help)
    add("--context-cap", type=positive, default=CONTEXT_CAP, help="positions that DFlash reads (default: %(default)s)")
    window_help = "a sliding window for all of DFlash's layers but the last (default: 0, as its file says)"
    add("--draft-swa", **from_environment("DRAFT_SWA", natural, 0), metavar="WINDOW", help=window_help)


def add_compression_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompt compression").add_argument
    add("--compress", type=float, metavar="RATIO", help="keep only this share of the prompt, as --drafter judges it")
    add("--prefill-compression", choices=["off", "always", "auto"], default="off", help="the same, by these two:")
    add("--prefill-keep-ratio", type=float, default=0.05, metavar="RATIO", help="default: %(default)s")
    add("--prefill-threshold", type=natural, default=32_000, metavar="TOKENS", help="for auto (default: %(default)s)")


def add_answering_arguments(parser: argparse.ArgumentParser) -> None:
    """What `generate` and `chat` take as flags, and a server from each request."""
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    add = parser.add_argument_group("keeping text").add_argument
    pin_help = "keep these token positions resident; may be repeated"
    add("--pin", type=position_range, action="append", default=[], metavar="START:STOP", help=pin_help)

    add = parser.add_argument_group("sampling", "By default as the checkpoint asks, and otherwise greedy.").add_argument
    longest = "the longest answer, with its reasoning (default: %(default)s)"
    add("--max-tokens", type=natural, default=MAX_TOKENS, help=longest)
    add("--stop", action="append", default=[], metavar="TEXT", help="end the answer before this; may be repeated")
    add("--temperature", type=float, help="0 always takes the likeliest token")
    add("--top-k", type=natural, help="sample from only this many of the likeliest tokens; 0 is all")
    add("--top-p", type=float, help="sample from the fewest tokens that hold this much probability")
    add("--seed", type=natural, help="makes sampling repeatable (default: a new one each run)")
    add("--repetition-penalty", type=float, help="above 1, the text's tokens get less likely")


def engine_options(args: argparse.Namespace) -> tuple[EngineOptions, list[str]]:
    """The options, and notes on what was looked for. One that a command has no flag for keeps its default."""
    given, notes = original.in_our_words(vars(args))
    known = {field.name: given[field.name] for field in fields(EngineOptions) if field.name in given}
    return EngineOptions(**known), notes


def start_engine(args: argparse.Namespace) -> Engine:
    options, notes = engine_options(args)
    checked_text(options.system or "", "--system")
    needs_drafter = options.compress is not None or options.policy_name == "drafter"
    if needs_drafter and not options.drafter:
        raise KVFlashError("--compress and --policy drafter need a small model to read the text; give --drafter MODEL")
    if options.drafter and not needs_drafter:
        raise KVFlashError(f"policy {options.policy} uses no drafter; leave out --drafter, or --policy")
    if options.compress is not None:
        checked_ratio(options.compress)
    if options.tree and options.speculate in (None, "none", *NAMED):
        raise KVFlashError("--tree needs probabilities; give --speculate a smaller model or a DFlash draft model")
    engine = Engine(options)
    engine.notes += notes
    return engine
