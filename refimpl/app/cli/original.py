"""The original C++ engine's flags and environment variables, as other ways to say ours. A flag beats a variable."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from refimpl.app.cli.arguments import memory_size, positive
from refimpl.ops.formats.kv import FORMATS
from refimpl.paging.settings import Settings
from refimpl.support.errors import KVFlashError, user_path

TREE_BUDGET = 22
DRAFTER_FILE, INSTALLED_DRAFTERS = "Qwen3-0.6B-BF16.gguf", Path("/opt/lucebox/models/drafter")
KV_SWITCHES = {"KV_F16": "f16", "KV_Q4": "q4_0", "KV_TQ3": "tq3_0"}


def variable(setting: str) -> tuple[str, str]:
    """A setting's variable and its value: LUCE_*, or if that is not set, the name that it had before."""
    name = f"LUCE_{setting}"
    if not os.environ.get(name):
        name = f"DFLASH_{setting}" if setting.startswith("KVFLASH") else f"DFLASH27B_{setting}"
    return name, os.environ.get(name, "")


def from_environment(setting: str, parse: Callable[[str], Any], default: Any = None) -> dict[str, Any]:
    """`type` and `default` for a flag. argparse parses a default only when the flag is absent."""
    name, value = variable(setting)

    def parsed(text: str) -> Any:
        try:
            return parse(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{error}, in the variable {name}") if text is value else error from None

    return {"type": parsed, "default": value or default}


def chunks_in(tokens: str) -> int:
    return -(-positive(tokens) // Settings.chunk)


def mebibytes(text: str) -> int:
    return positive(text) << 20


def gibibytes(text: str) -> int:
    try:
        return memory_size(f"{text}GiB")
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected a number of GiB, such as 14.5, not {text!r}") from None


def in_our_words(flags: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The parsed flags, with those that are more than another name worked out, and notes on what was looked for."""
    given = flags | {"kv": _kv_format(flags), "pool": flags["pool"] or flags["kvflash"] or "auto"}
    if flags.get("ddtree"):
        given["tree"] = flags["tree"] or TREE_BUDGET
    if flags.get("spark"):
        given["gpu_memory"] = flags["gpu_memory"] or sys.maxsize
    if flags.get("prefill_compression", "off") != "off":
        given["compress"] = flags["prefill_keep_ratio"] if flags["compress"] is None else flags["compress"]
        given["compress_from"] = flags["prefill_threshold"] if flags["prefill_compression"] == "auto" else 0
    wanted = given.get("compress") is not None or flags["policy"] in (None, "drafter")
    if flags["drafter"] is None and wanted:
        given["drafter"] = variable("KVFLASH_DRAFTER")[1] or None
    if flags["exact"] is None and ((flags["kvflash"] and not flags["pool"]) or given["drafter"] == "auto"):
        given["exact"] = False  # the original always evicts, even if it finds no drafter
    if given["drafter"] != "auto":
        return given, []
    if not wanted:
        return given | {"drafter": None}, [f"--drafter auto: policy {flags['policy']} uses none"]
    given["drafter"], found = _find_drafter(flags["model"])
    if given["drafter"] is None and (given.get("compress") is not None or flags["policy"]):
        raise KVFlashError(f"{found}; give --drafter MODEL")
    return given, [found]


def _kv_format(flags: dict[str, Any]) -> str | None:
    """Named by the flags, or else by the two variables that name one, or else by a switch."""
    switches = {kv: variable(setting) for setting, kv in KV_SWITCHES.items()}
    levels = [
        {f"--{name.replace('_', '-')}": flags[name] for name in ("kv", "cache_type_k", "cache_type_v")},
        dict(map(variable, ("KV_K", "KV_V"))),
        {name: kv for kv, (name, value) in switches.items() if value not in ("", "0")},
    ]
    named = next(filter(None, ({name: kv for name, kv in level.items() if kv} for level in levels)), {})
    if len(set(named.values())) > 1 or not set(named.values()) <= FORMATS.keys():
        asked = " and ".join(f"{name} asks for {kv}" for name, kv in named.items())
        raise KVFlashError(f"{asked}; keys and values share one format, out of {', '.join(FORMATS)}")
    return next(iter(named.values()), None)


def _find_drafter(model: str) -> tuple[str | None, str]:
    beside = [user_path(model).absolute().parent] if os.path.exists(user_path(model)) else []
    folders = [*(folder / inner for folder in beside for inner in ("", "drafter", "draft")), INSTALLED_DRAFTERS]
    for folder in folders:
        if os.access(folder / DRAFTER_FILE, os.R_OK):
            return str(folder / DRAFTER_FILE), f"--drafter auto found {folder / DRAFTER_FILE}"
    return None, f"--drafter auto found no {DRAFTER_FILE} in {', '.join(map(str, folders))}"
