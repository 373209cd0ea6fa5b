"""Time a GGUF file on the CPU, beside llama.cpp and beside our own float32 path."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from typing import Any

import numpy as np

from refimpl.bench.engine.decode import Timing, add_run_arguments, time_kvflash
from refimpl.bench.tools.machine import in_new_process, peak_memory, processor
from refimpl.checkpoints.gguf.files import Files, is_gguf
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.memory import format_bytes

OURS, WIDENED = "kvflash", "kvflash, float32"
PEERS = {"llama.cpp": False, "llama.cpp, flash attention": True}  # on a CPU, either may be the faster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .gguf file, or owner/repo:QUANT")
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> None:
    whole_number("--tokens", args.tokens, least=1)
    whole_number("--new-tokens", args.new_tokens, least=1)
    if not is_gguf(args.model):
        raise KVFlashError(f"{args.model} is no GGUF file, and llama.cpp reads nothing else")
    if not importlib.util.find_spec("llama_cpp"):
        raise KVFlashError("this benchmark times llama.cpp too; `pip install llama-cpp-python` compiles it")
    paths = [str(part) for part in Files.open(args.model).downloaded().parts]

    from refimpl.cpu_kernels.compiling import THREADS  # Numba is slow to import

    note(f"timing {OURS}")
    ours, ids, figures = in_new_process(time_kvflash, args, None)
    figures |= {"file_bytes": sum(map(os.path.getsize, paths)), "start_seconds": _start_seconds(paths[0], args.pool)}
    note(f"timing {WIDENED}")
    arms = {OURS: ours, WIDENED: in_new_process(time_kvflash, args, True)[0]}
    for name, flash_attention in PEERS.items():
        note(f"timing {name}")
        arms[name] = in_new_process(_time_llamacpp, paths[0], ids, args.new_tokens, flash_attention, THREADS)

    about = {"cpu": processor(), "llama_cpp_python": importlib.metadata.version("llama_cpp_python")}
    if args.json:
        print(json.dumps(about | figures | {"arms": {name: asdict(timing) for name, timing in arms.items()}}))
    else:
        _report(args, about, figures, arms)


def _report(args: argparse.Namespace, about: dict[str, str], figures: dict[str, Any], arms: dict[str, Timing]) -> None:
    ours = arms[OURS]
    print(f"{args.model}, {args.tokens:,} random tokens then {args.new_tokens} decoded, on {about['cpu']}")
    print(
        f"kvflash has a pool of {args.pool} under {args.policy}; llama-cpp-python {about['llama_cpp_python']} has none"
    )
    rows = [[name, f"{t.prefill:.1f}", f"{t.decode:.2f}", format_bytes(t.peak_bytes)] for name, t in arms.items()]
    for label, others in (("over the faster llama.cpp", PEERS), ("over float32", [WIDENED])):
        prefill, decode = max(arms[name].prefill for name in others), max(arms[name].decode for name in others)
        rows.append([label, f"{ours.prefill / prefill:.2f}", f"{ours.decode / decode:.2f}", ""])
    print(table(["", "prefill tokens/s", "decode tokens/s", "peak memory"], rows))
    print(
        f"kvflash's peak is the file ({format_bytes(figures['file_bytes'])}), the host store "
        f"({format_bytes(figures['host_bytes'])}) and "
        f"{format_bytes(ours.peak_bytes - figures['file_bytes'] - figures['host_bytes'])} more. "
        f"With its kernels compiled, `kvflash generate` starts, writes two tokens and ends in "
        f"{figures['start_seconds']:.2f} s."
    )


def _start_seconds(path: str, pool: int) -> float:
    """The median of three runs."""
    flags = ["--device", "cpu", "--pool", str(pool), "--raw", "--prompt", "Once upon a time", "--max-tokens", "2"]
    command, seconds = [sys.executable, "-m", "refimpl", "generate", path, *flags], []
    for _ in range(3):
        started = time.perf_counter()
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise KVFlashError(f"`kvflash generate` failed: {' '.join(run.stderr.split())}")
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds))


def _time_llamacpp(path: str, ids: list[int], new_tokens: int, flash_attention: bool, threads: int) -> Timing:
    """With as many threads as we have, its own f16 cache, and windows no longer than they need be."""
    import llama_cpp

    options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention, "swa_full": False}
    model = llama_cpp.Llama(path, n_ctx=len(ids) + new_tokens, verbose=False, **options)
    model.eval(ids[:8])
    model.reset()
    started = time.perf_counter()
    model.eval(ids)
    prefilled = time.perf_counter()
    for _ in range(new_tokens):
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
        model.eval([int(logits.argmax())])
    return Timing(len(ids) / (prefilled - started), new_tokens / (time.perf_counter() - prefilled), peak_memory())
