"""A checkpoint's settings, read so that a missing, malformed or unsupported one is refused by name."""

import json
from pathlib import Path
from typing import Any

from refimpl.support.errors import KVFlashError, whole_number

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # the values of `layer_types`
MOST_LAYERS = 4096
SAMPLING_RANGES: dict[str, tuple[tuple[type, ...], Any, Any]] = {  # the types, the least and the most
    "do_sample": ((bool,), False, True),
    "temperature": ((int, float), 0, 100),
    "top_k": ((int,), 1, 2**31),
    "top_p": ((int, float), 1e-6, 1),
    "repetition_penalty": ((int, float), 1e-3, 1e3),
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise KVFlashError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise KVFlashError(f"{path} is cut off or is not JSON ({error}); download it again") from error
    if not isinstance(content, dict):
        raise KVFlashError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def eos_ids(*named: Any) -> frozenset[int]:
    """The ids in several values of `eos_token_id`. Files give it as null, a number or a list."""
    lists = (value if isinstance(value, list) else [value] for value in named if value is not None)
    return frozenset(whole_number("eos_token_id", id_, 0) for ids in lists for id_ in ids)


def generation_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Those that kvflash has a use for. They are advice, so an impossible one is left out. Stops are a list."""
    settings = {
        key: value
        for key, (types, least, most) in SAMPLING_RANGES.items()
        if type(value := values.get(key)) in types and least <= value <= most
    }
    stops = values.get("stop_strings")
    stops = [stop for stop in (stops if isinstance(stops, list) else [stops]) if isinstance(stop, str) and stop]
    return settings | ({"stop_strings": stops} if stops else {})


def suppressed(ids: Any, origin: str) -> dict[str, list[int]]:
    """The setting for the tokens that a model must never write. This is no mere advice, so a bad one is refused."""
    if ids is not None and not (isinstance(ids, list) and all(type(id_) is int and id_ >= 0 for id_ in ids)):
        raise KVFlashError(f"suppress_tokens in {origin} must be a list of token ids, not {ids!r:.60}")
    return {"suppress_tokens": ids} if ids else {}


class Config:
    """A model's settings as config.json spells them, or a part of them. A key that is null counts as absent."""

    def __init__(self, values: dict[str, Any], origin: str = "config.json") -> None:
        self.origin = origin  # what messages call the file
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __or__(self, overrides: dict[str, Any]) -> "Config":
        return Config(self.values | Config(overrides).values, self.origin)

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def require(self, key: str, default: Any = None) -> Any:
        value = self.get(key, default)
        if value is None:
            raise KVFlashError(f"{self.origin} has no {key}")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = whole_number(f"{key} in {self.origin}", self.require(key, default), least)
        if value > most:
            raise KVFlashError(f"{key} in {self.origin} must be at most {most:,}, not {value:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.require(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            raise KVFlashError(f"{key} in {self.origin} must be a positive number, not {value!r}")
        return float(value)

    def cap(self, key: str) -> float | None:
        """A soft cap. Absent or 0, there is none."""
        return None if self.get(key, 0) == 0 else self.number(key)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise KVFlashError(f"{key} in {self.origin} must be true or false, not {value!r}")
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise KVFlashError(f"{key} in {self.origin} must be an object, not {value!r}")
        return Config(value, self.origin)

    def only(self, key: str, *supported: Any) -> Any:
        """The key's value, which must be a supported one. Absent, it is the first."""
        value = self.get(key, supported[0])
        if value not in supported:
            choices = " or ".join(json.dumps(choice) for choice in supported)
            raise KVFlashError(f"{self.origin} has {key} = {json.dumps(value)}, and kvflash supports only {choices}")
        return value

    def per_layer(self, key: str, default: list[Any], *supported: Any) -> list[Any]:
        """A list with an entry for each layer. If `supported` values are given, every entry must be one."""
        values = self.get(key, default)
        if not isinstance(values, list) or len(values) != self.layers or None in values:
            raise KVFlashError(f"{key} in {self.origin} must be a list with an entry for each of {self.layers} layers")
        return [(self | {key: value}).only(key, *supported) for value in values] if supported else values

    # What nearly every part of a model needs.

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", most=MOST_LAYERS)

    @property
    def width(self) -> int:
        return self.count("hidden_size")

    @property
    def eps(self) -> float:
        return self.number("rms_norm_eps", 1e-6)


def read_config(folder: Path) -> Config:
    """The text model's settings. A multimodal checkpoint nests them, but keeps a few at the top level."""
    top = Config(read_json(folder / "config.json"))
    text = top.section("text_config") if "text_config" in top else top
    if any(key in part for part in (top, text) for key in ("quantization_config", "quantization")):
        raise KVFlashError("this checkpoint is quantised (see its config.json); use a BF16, F16 or F32 one, or GGUF")
    stop_ids = eos_ids(top.get("eos_token_id"), text.get("eos_token_id"))
    from_top = {key: top.get(key) for key in ("model_type", "tie_word_embeddings", "dtype", "torch_dtype")}
    return text | from_top | {"eos_token_id": sorted(stop_ids)}
