"""From a folder, a GGUF file or a Hugging Face id to a model on a device."""

from refimpl.checkpoints.checkpoint import Checkpoint, Listing
from refimpl.checkpoints.config import Config
from refimpl.checkpoints.containers import open_checkpoint
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.checkpoints.usual_mix import UsualMix
from refimpl.checkpoints.weights import FromCheckpoint, Holding, Random, Survey, Weights
from refimpl.device import CompiledCpuDevice, CpuDevice, open_device
from refimpl.models.expert_placement import RESERVE, Placement
from refimpl.models.expert_profile import ExpertProfile
from refimpl.models.fitting import ExpertKeeper, check_fit, place, usable_memory, uses_of
from refimpl.models.gemma3 import Gemma3
from refimpl.models.gemma4 import Gemma4
from refimpl.models.laguna import Laguna
from refimpl.models.llama import Llama
from refimpl.models.model import Model
from refimpl.models.qwen2 import Qwen2
from refimpl.models.qwen3 import Qwen3
from refimpl.models.qwen3_5 import Qwen35
from refimpl.models.qwen3_5_moe import Qwen35Moe
from refimpl.models.qwen3_moe import Qwen3Moe
from refimpl.models.smollm3 import SmolLM3
from refimpl.support.errors import FilePath, KVFlashError
from refimpl.support.memory import format_bytes, total_host_memory

FAMILIES: dict[str, type[Model]] = {
    "llama": Llama,
    "mistral": Llama,  # the first Mistral had a window in every layer, and is refused for it; the later ones have none
    "smollm3": SmolLM3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "laguna": Laguna,
}


def load_model(
    source: FilePath,
    device: str = "cpu",
    *,
    random_weights: bool | str = False,
    widen: bool | None = None,
    round_activations: bool = True,
    precise: bool = True,
    gpu_memory: int | None = None,
    reserve: int = RESERVE,
    profile: ExpertProfile | None = None,
) -> Model:
    """Load a folder, a Hugging Face id, a GGUF file or `owner/repo:QUANT` onto "cpu" or "cuda".

    `random_weights` builds the model from its settings alone, for timing: True in 16 bits (or in a GGUF file's own
    types), and "q4_k_m" in llama.cpp's usual mix.

    `widen` says whether weights become float32 up front. By default quantised ones never do. The others do on the
    CPU, if that takes at most half of the machine's memory; otherwise they stay memory-mapped and are widened on use.

    With `round_activations=False`, products with quantised weights are unrounded: they equal those with the
    dequantised weights, up to the order of the sums. By default a kernel may round its operands for speed.

    With `precise=False`, a GPU rounds a wide batch's activations to the type of 16-bit weights, as PyTorch does.

    `gpu_memory` caps the bytes that the GPU is to hold, of which `reserve` are left for contexts. The experts that
    then do not fit are offloaded to the host. A `profile` says which are the busiest, and goes on counting their uses.
    """
    target = open_device(device, precise)
    gpu = None if gpu_memory is None else usable_memory(target, gpu_memory)
    checkpoint = open_checkpoint(source)
    config, family = checkpoint.config, _family(checkpoint.config)

    # Refuse an unsupported setting, or a model that cannot fit, before any weight is downloaded.
    _, survey = _survey(config, _listing(checkpoint, random_weights))
    tokenizer = checkpoint.tokenizer(family.needs_bos)
    stop_ids = checkpoint.stop_ids(tokenizer)
    roomy = target.name == "cpu" and survey.loaded_bytes(Holding(widen_floats=True)) <= total_host_memory() // 2
    holding = Holding(roomy if widen is None else widen, bool(widen), round_activations)
    if target.name == "cpu" and survey.quantised and not widen:
        target = CompiledCpuDevice()
    stays_mapped = target.name == "cpu" and not holding.widen_floats and not random_weights

    def fit(survey: Survey) -> Placement | None:
        uses = uses_of(profile, survey)
        if gpu is not None:
            return place(survey, holding, gpu, reserve, uses)
        if not stays_mapped:
            check_fit(survey, target, holding)
        return None

    placement = fit(survey)
    weights: FromCheckpoint | Random = Random(survey.listing, target, holding)
    if not random_weights:
        weights = FromCheckpoint(checkpoint.tensors(), target, holding)
        if _tied(config) and not weights.tensors.tie_embeddings((config.count("vocab_size"), config.width)):
            config |= {"tie_word_embeddings": False}
        # Refuse a missing or misshapen tensor before any is read. The files also give each one's stored type.
        _, survey = _survey(config, weights.listing)
        placement = fit(survey)

    keeper = ExpertKeeper(target, placement, profile)
    try:
        model = family(config, Weights(weights, target, keep=keeper))
        keeper.finish()
    except MemoryError as error:
        size = format_bytes(survey.loaded_bytes(holding))
        raise KVFlashError(f"the {size} of weights do not fit on the {target.description}") from error
    if isinstance(weights, FromCheckpoint):
        weights.close()
    model.name, model.tokenizer, model.stop_ids = str(source), tokenizer, stop_ids
    model.step_bytes = survey.bytes_per_token(_tied(config))
    model.generation, model.placement = checkpoint.generation(), placement
    model.suppressed_ids = tuple(model.generation.get("suppress_tokens", ()))
    model.holding, model.arithmetic = holding, str(holding if survey.quantised else model.lm_head.dtype)
    if not precise and target.name != "cpu":
        model.arithmetic += ", one term"
    return model


def load_tokenizer(source: FilePath) -> Tokenizer | None:
    """The tokenizer that `load_model` would give, without touching a weight."""
    checkpoint = open_checkpoint(source)
    return checkpoint.tokenizer(_family(checkpoint.config).needs_bos)


def survey_model(source: FilePath, random_weights: bool | str = False) -> tuple[Model, Survey]:
    """A model with a layout but no weights, and its weights' sizes. Only config.json or the GGUF header is read."""
    checkpoint = open_checkpoint(source, config_only=True)
    model, survey = _survey(checkpoint.config, _listing(checkpoint, random_weights))
    model.name, model.step_bytes = str(source), survey.bytes_per_token(_tied(checkpoint.config))
    return model, survey


def _survey(config: Config, listing: Listing) -> tuple[Model, Survey]:
    survey = Survey(listing)
    model = _family(config)(config, Weights(survey, CpuDevice()))
    listing.refuse_left_overs()
    return model, survey


def _listing(checkpoint: Checkpoint, random_weights: bool | str) -> Listing:
    if not isinstance(random_weights, str):
        return checkpoint.listing()
    if random_weights.lower() != "q4_k_m":
        raise KVFlashError(f'random_weights must be True, False or "q4_k_m", not {random_weights!r}')
    return UsualMix(checkpoint.config, _tied(checkpoint.config))


def _tied(config: Config) -> bool:
    return config.flag("tie_word_embeddings", _family(config).tied_by_default)


def _family(config: Config) -> type[Model]:
    if "DFlash" in str(config.get("architectures")):
        raise KVFlashError("this is a DFlash draft, which cannot run alone; give it to --speculate or load_proposer")
    model_type = config.require("model_type")
    name = str(model_type).removesuffix("_text")  # a multimodal model's text part, saved alone
    if name not in FAMILIES:
        raise KVFlashError(f"unknown model type {model_type!r}; kvflash runs {', '.join(FAMILIES)}")
    return FAMILIES[name]
