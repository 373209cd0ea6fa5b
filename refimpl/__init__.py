"""KVFlash: an LLM's KV cache in a fixed pool. These names are the public interface; start reading at `minimal.py`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refimpl.context import Context
    from refimpl.decoding.speculation.proposers.load import load_proposer
    from refimpl.decoding.speculation.proposers.proposer import Proposer
    from refimpl.models.expert_profile import ExpertProfile
    from refimpl.models.load import load_model
    from refimpl.policies.policy import Policy
    from refimpl.prefix_cache import PrefixCache
    from refimpl.support.errors import KVFlashError

__all__ = [
    "Context",
    "ExpertProfile",
    "KVFlashError",
    "Policy",
    "PrefixCache",
    "Proposer",
    "load_model",
    "load_proposer",
]

# Each is imported when first used, so that the command is running, and can catch a Ctrl-C, before NumPy loads.
_MODULES = {
    "Context": "context",
    "ExpertProfile": "models.expert_profile",
    "KVFlashError": "support.errors",
    "Policy": "policies.policy",
    "PrefixCache": "prefix_cache",
    "Proposer": "decoding.speculation.proposers.proposer",
    "load_model": "models.load",
    "load_proposer": "decoding.speculation.proposers.load",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'refimpl' has no attribute {name!r}")
    return getattr(import_module(f"refimpl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
