"""KVFlash: an LLM's KV cache in a fixed pool. These names are the public interface; `context.py` is the way in."""

from refimpl.context import Context
from refimpl.decoding.proposers.load import load_proposer
from refimpl.decoding.proposers.proposer import Proposer
from refimpl.errors import KVFlashError
from refimpl.models.load import load_model
from refimpl.policies.policy import Policy
from refimpl.prefix_cache import PrefixCache

__all__ = ["Context", "KVFlashError", "Policy", "PrefixCache", "Proposer", "load_model", "load_proposer"]
