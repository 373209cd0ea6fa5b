"""From a folder or a Hugging Face id to a model on a device."""

import os
from pathlib import Path

from refimpl.device import CpuDevice, open_device
from refimpl.errors import KVFlashError
from refimpl.memory import format_bytes, total_host_memory
from refimpl.models import hub
from refimpl.models.checkpoint import Checkpoint
from refimpl.models.config import Config, read_json
from refimpl.models.llama import Llama
from refimpl.models.model import Model
from refimpl.models.qwen3 import Qwen3
from refimpl.models.tokenizer import Tokenizer
from refimpl.models.weights import Random, Stored, Survey, Weights

FAMILIES: dict[str, type[Model]] = {"llama": Llama, "qwen3": Qwen3}


def load_model(
    source: str | os.PathLike[str], device: str = "cpu", *, random_weights: bool = False, widen: bool | None = None
) -> Model:
    """Load a checkpoint from a folder or a Hugging Face id onto "cpu" or "cuda".

    `random_weights` builds the model from config.json alone, for timing. `widen` says whether weights become
    float32 up front. By default they do on the CPU, if that takes at most half of the machine's memory;
    otherwise they stay memory-mapped there and are widened on use.
    """
    target = open_device(device)
    folder = hub.locate(source)
    config = Config(read_json(folder / "config.json"))
    family = _family(config)
    family(config, Weights(Survey(), CpuDevice()))  # refuses an unsupported setting before any weight is downloaded

    checkpoint = None
    if not random_weights:
        hub.fetch_weights(source, folder)
        checkpoint = Checkpoint(folder)
    survey = Survey(checkpoint)
    family(config, Weights(survey, CpuDevice()))  # refuses a missing or misshapen tensor before any is read

    on_cpu = target.name == "cpu"
    if widen is None:
        widen = on_cpu and 4 * survey.parameters <= total_host_memory() // 2
    weights = Stored(checkpoint, target, widen) if checkpoint else Random(target, widen)
    try:
        model = family(config, Weights(weights, target))
    except MemoryError as error:
        size = format_bytes(sum(request.stored_bytes for request in survey.requests.values()))
        raise KVFlashError(f"the {size} of weights do not fit on the {target.description}") from error
    if isinstance(weights, Stored) and (widen or not on_cpu):
        weights.release_files()

    model.name = str(source)
    model.tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").is_file() else None
    model.stop_ids = _stop_ids(folder, config, model.tokenizer)
    return model


def _family(config: Config) -> type[Model]:
    if "quantization_config" in config or "quantization" in config:
        raise KVFlashError("this checkpoint is quantised (see its config.json); use a BF16, F16 or F32 one")
    model_type = config.require("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise KVFlashError(f"unknown model type {model_type!r}; kvflash runs {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def _stop_ids(folder: Path, config: Config, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every end-of-text id that any of the files names: no single file has them all."""
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.is_file() else {}
    named = [config.get("eos_token_id"), generation.get("eos_token_id"), tokenizer and tokenizer.eos_id]
    return frozenset(id_ for ids in named if ids is not None for id_ in (ids if isinstance(ids, list) else [ids]))
