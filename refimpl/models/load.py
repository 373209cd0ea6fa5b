"""From a folder or a Hugging Face id to a model on a device."""

import os
from pathlib import Path

from refimpl.device import CpuDevice, Device, open_device
from refimpl.errors import KVFlashError
from refimpl.memory import available_host_memory, format_bytes, total_host_memory
from refimpl.models import hub
from refimpl.models.checkpoint import Checkpoint
from refimpl.models.config import Config, listed_ids, read_config, read_json
from refimpl.models.gemma4 import Gemma4
from refimpl.models.laguna import Laguna
from refimpl.models.llama import Llama
from refimpl.models.model import Model
from refimpl.models.qwen3 import Qwen3
from refimpl.models.qwen3_5 import Qwen35
from refimpl.models.qwen3_5_moe import Qwen35Moe
from refimpl.models.tokenizer import Tokenizer
from refimpl.models.weights import Random, Stored, Survey, Weights

FAMILIES: dict[str, type[Model]] = {
    "llama": Llama,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "gemma4": Gemma4,
    "laguna": Laguna,
}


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
    config = read_config(folder)
    family = _family(config)
    tokenizer = _tokenizer(folder, config, family)
    stop_ids = _stop_ids(folder, config, tokenizer)

    # Refuse an unsupported setting, or a model that cannot fit, before any weight is downloaded.
    survey = Survey()
    family(config, Weights(survey, CpuDevice()))
    if widen is None:
        widen = target.name == "cpu" and survey.loaded_bytes(widen=True) <= total_host_memory() // 2
    stays_mapped = target.name == "cpu" and not widen and not random_weights
    if not stays_mapped:
        _check_fit(survey, target, widen)

    weights: Stored | Random = Random(target, widen)
    if not random_weights:
        hub.fetch_weights(source, folder)
        weights = Stored(Checkpoint(folder), target, widen)
        # Refuse a missing or misshapen tensor before any is read. The files also say how wide each one is.
        survey = Survey(weights.checkpoint)
        family(config, Weights(survey, CpuDevice()))
        if not stays_mapped:
            _check_fit(survey, target, widen)

    try:
        model = family(config, Weights(weights, target))
    except MemoryError as error:
        size = format_bytes(survey.loaded_bytes(widen))
        raise KVFlashError(f"the {size} of weights do not fit on the {target.description}") from error
    if isinstance(weights, Stored):
        weights.close()
    model.name, model.tokenizer, model.stop_ids = str(source), tokenizer, stop_ids
    return model


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer | None:
    """The tokenizer that `load_model` would give, without touching a weight."""
    folder = hub.locate(source)
    config = read_config(folder)
    return _tokenizer(folder, config, _family(config))


def survey_model(source: str | os.PathLike[str]) -> tuple[Model, Survey]:
    """From config.json alone: a model that has its layout but cannot run, and what its weights would take."""
    config = read_config(hub.locate(source, config_only=True))
    survey = Survey(itemsize=4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2)
    model = _family(config)(config, Weights(survey, CpuDevice()))
    model.name = str(source)
    return model, survey


def _family(config: Config) -> type[Model]:
    model_type = config.require("model_type")
    name = str(model_type).removesuffix("_text")  # a multimodal model's text part, saved alone
    if name not in FAMILIES:
        raise KVFlashError(f"unknown model type {model_type!r}; kvflash runs {', '.join(FAMILIES)}")
    return FAMILIES[name]


def _check_fit(survey: Survey, device: Device, widen: bool) -> None:
    needed, free = survey.loaded_bytes(widen), device.free_memory()
    cure = "see `kvflash plan`, or run it on the CPU, where weights can stay memory-mapped"
    if free is None:
        free, cure = available_host_memory(), "a checkpoint loaded with widen=False stays memory-mapped instead"
    if needed > free:
        raise KVFlashError(
            f"the weights take {format_bytes(needed)}, and the {device.description} has {format_bytes(free)} free; "
            + cure
        )


def _tokenizer(folder: Path, config: Config, family: type[Model]) -> Tokenizer | None:
    if not (folder / "tokenizer.json").is_file():
        return None
    return Tokenizer(folder, config.count("bos_token_id", 2, least=0) if family.needs_bos else None)


def _stop_ids(folder: Path, config: Config, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every end-of-text id that any of the files names: no single file has them all."""
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.is_file() else {}
    named = [config.get("eos_token_id"), generation.get("eos_token_id"), tokenizer and tokenizer.eos_id]
    return frozenset(id_ for ids in named for id_ in listed_ids(ids, "eos_token_id"))
