"""A checkpoint's settings, read so that a missing, malformed or unsupported one is refused by name."""

import json
import math
from pathlib import Path
from typing import Any

from refimpl.errors import KVFlashError, whole_number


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


class Config:
    """config.json, or a part of it. A key that is null counts as absent."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def require(self, key: str, default: Any = None) -> Any:
        value = self.get(key, default)
        if value is None:
            raise KVFlashError(f"config.json has no {key}")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        return whole_number(f"{key} in config.json", self.require(key, default), least)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.require(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise KVFlashError(f"{key} in config.json must be a positive number, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise KVFlashError(f"{key} in config.json must be true or false, not {value!r}")
        return value

    def only(self, key: str, *supported: Any) -> Any:
        """The key's value, which must be a supported one. Absent, it is the first."""
        value = self.get(key, supported[0])
        if value not in supported:
            choices = " or ".join(json.dumps(choice) for choice in supported)
            raise KVFlashError(f"config.json has {key} = {json.dumps(value)}, and kvflash supports only {choices}")
        return value
