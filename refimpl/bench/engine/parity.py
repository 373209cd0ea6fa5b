"""Compare our logits with transformers', and name the first layer that differs."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refimpl.bench.facts import story
from refimpl.cache_spec import Sliding
from refimpl.checkpoints import hub
from refimpl.checkpoints.gguf.files import Files, is_gguf
from refimpl.checkpoints.safetensors_files import SafetensorsFiles
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.sequence import Sequence, settings_for
from refimpl.support.display import note
from refimpl.support.errors import FilePath, KVFlashError, whole_number

TOLERANCE = 5e-3
PAST_THE_WINDOW = 128  # tokens


class Trace(NamedTuple):
    layers: np.ndarray  # each layer's output: [layers, T, E]
    logits: np.ndarray  # [T, V]


class Comparison(NamedTuple):
    logit_error: float  # the largest absolute difference
    layer_errors: list[float]  # the same, as a share of the largest value in that token's output
    same_top_token: float  # the share of positions
    failure: str | None


def compare(ours: Trace, theirs: Trace, tolerance: float) -> Comparison:
    """Only the logits can fail, and NaN does. The layers say where the trouble starts."""
    errors = np.abs(ours.logits - theirs.logits)
    by_token = np.abs(ours.layers - theirs.layers).max(axis=-1) / np.abs(theirs.layers).max(axis=-1)  # [layers, T]
    failure = None
    if not errors.max() <= tolerance:
        position, token = np.unravel_index(errors.argmax(), errors.shape)
        wrong = np.sum(~(errors.max(axis=-1) <= tolerance))
        failure = (
            f"{wrong} of {len(errors)} positions differ; "
            f"the logit of id {token} at position {position} is {ours.logits[position, token]:.6g}, "
            f"and should be {theirs.logits[position, token]:.6g} within {tolerance:g}; "
        )
        # Logits reach about 10, so a tenth of the tolerance in a layer is enough to explain the failure.
        differing = np.argwhere(~(by_token <= tolerance / 10))
        if len(differing):
            failure += "the first layer that differs is layer {}, from position {}".format(*differing[0])
        else:
            failure += "every layer agrees, so look at the final norm and the head"
    same_top_token = np.mean(ours.logits.argmax(axis=-1) == theirs.logits.argmax(axis=-1))
    return Comparison(float(errors.max()), by_token.max(axis=1).tolist(), float(same_top_token), failure)


def trace_kvflash(model: Model, ids: list[int]) -> Trace:
    """With a full float32 cache, in the usual batches."""
    outputs: list[list[np.ndarray]] = [[] for _ in model.layout]
    settings = settings_for(model, pool=None, kv="f32", max_ctx=len(ids))
    sequence = Sequence(model, settings, watcher=lambda layer, hidden: outputs[layer].append(hidden.copy()))
    logits: list[np.ndarray] = []
    for _ in sequence.feed(ids, logits):
        pass
    return Trace(np.stack([np.concatenate(batches) for batches in outputs]), np.array(logits))


def trace_transformers(source: FilePath, ids: list[int]) -> Trace:
    """In float32, in one batch."""
    import torch

    outputs: list[np.ndarray] = []
    model = load_in_float32(source) if is_gguf(source) else _load_widening_on_use(hub.locate(source))
    for layer in model.get_decoder().layers:
        layer.register_forward_hook(lambda module, inputs, output: outputs.append(output[0].numpy().copy()))
    with torch.no_grad():
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    return Trace(np.stack(outputs), logits.numpy())


def as_transformers_takes_it(source: FilePath) -> dict[str, Any]:
    """Arguments for `from_pretrained`. It has a GGUF reader of its own, which shares nothing with ours."""
    arguments = {"pretrained_model_name_or_path": source, "trust_remote_code": False}
    if not is_gguf(source):
        return arguments
    if not all(map(importlib.util.find_spec, ("gguf", "accelerate"))):
        raise KVFlashError("transformers needs two more packages to read GGUF: pip install gguf accelerate")
    first, *others = (Path(str(part)) for part in Files.open(source).downloaded().parts)
    if others:
        raise KVFlashError(f"transformers cannot read a split file such as {first}, so it cannot serve as a peer")
    return arguments | {"pretrained_model_name_or_path": first.parent, "gguf_file": first.name}


def load_in_float32(source: FilePath) -> Any:
    """The whole model in memory, dequantised if need be."""
    import torch
    from transformers import AutoModelForCausalLM

    arguments = as_transformers_takes_it(source)
    try:
        model, report = AutoModelForCausalLM.from_pretrained(**arguments, dtype=torch.float32, output_loading_info=True)
    except Exception as error:  # it knows fewer architectures than we do, and fails in many ways
        raise KVFlashError(f"transformers cannot read {source} ({' '.join(str(error).split())[:200]})") from error
    if missing := report["missing_keys"]:
        raise KVFlashError(f"transformers did not find {min(missing)} in {source}, so it cannot serve as a reference")
    return model


def _load_widening_on_use(folder: Path) -> Any:
    """transformers' float32 model, whose matrices stay in the mapped files except while their module runs.

    Loading in bfloat16 would not do: that also rounds constants, such as Gemma's embedding scale.
    """
    import torch
    from transformers import AutoModelForCausalLM

    types = SafetensorsFiles(folder).matrix_types()
    stored = torch.bfloat16 if types == {"BF16"} else torch.float16 if types == {"F16"} else torch.float32

    def keep_narrow(module: Any, name: str, parameter: Any) -> Any:
        """The loader gives each tensor the type of the empty parameter that awaits it."""
        if parameter.is_meta and parameter.ndim > 1 and parameter.dtype != stored:
            return torch.nn.Parameter(parameter.to(stored))
        return None

    with torch.nn.modules.module.register_module_parameter_registration_hook(keep_narrow):
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := report["missing_keys"]:
        raise KVFlashError(f"transformers did not find {min(missing)} in {folder}, so it cannot serve as a reference")

    class Widen(torch.nn.Module):
        def forward(self, weight: Any) -> Any:
            return weight.float()

    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype != torch.float32:
                torch.nn.utils.parametrize.register_parametrization(module, name, Widen(), unsafe=True)
    return model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hugging Face id, a .gguf file or owner/repo:QUANT")
    add("--tokens", type=int, help=f"the length of the text (default: the sliding window, if any, + {PAST_THE_WINDOW})")
    add("--tolerance", type=float, default=TOLERANCE, help="for any one logit (default: %(default)s)")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.tolerance < np.inf:
        raise KVFlashError(f"--tolerance must be a positive number, not {args.tolerance}")
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise KVFlashError("this needs PyTorch and transformers: pip install 'kvflash[peers]'") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    model = load_model(args.model, widen=False, round_activations=False)  # mapped, so both sides share the weights
    ids = _text(model, args.tokens)
    note(f"{model.name}: {len(ids):,} tokens through kvflash")
    ours = trace_kvflash(model, ids)
    note(f"and through transformers {transformers.__version__}")
    result = compare(ours, trace_transformers(args.model, ids), args.tolerance)

    if args.json:
        print(json.dumps({"tokens": len(ids), "tolerance": args.tolerance, **result._asdict()}))
    else:
        print("layer  kind       relative error")
        for layer, (memory, layer_error) in enumerate(zip(model.layout, result.layer_errors, strict=True)):
            print(f"{layer:>5}  {type(memory).__name__.lower():<9}  {layer_error:.1e}")
        print(f"logits differ by {result.logit_error:.1e} at most; same top token at {result.same_top_token:.1%}")
        print(f"FAILED: {result.failure}" if result.failure else f"passed: within {args.tolerance:g}")
    return 1 if result.failure else 0


def _text(model: Model, length: int | None) -> list[int]:
    """Prose, or random ids for a model without a tokenizer."""
    if length is None:
        window = max((memory.window for memory in model.layout if isinstance(memory, Sliding)), default=0)
        length = min(window + PAST_THE_WINDOW, model.max_ctx)
    if whole_number("--tokens", length, 1) > model.max_ctx:
        raise KVFlashError(f"--tokens {length:,} is beyond this model's limit of {model.max_ctx:,}")
    if model.tokenizer is None:
        note("the model has no tokenizer, so the text is random ids")
        return np.random.default_rng(0).integers(model.vocab_size, size=length).tolist()
    return np.resize(model.tokenizer.encode_raw("\n\n".join(story())), length).tolist()
