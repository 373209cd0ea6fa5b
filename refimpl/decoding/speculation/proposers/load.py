"""From a name, a folder, a Hugging Face id or a loaded model to a proposer."""

import os

from refimpl.decoding.speculation.proposers.dflash import CONTEXT_CAP, DFlash
from refimpl.decoding.speculation.proposers.ngram import Ngram
from refimpl.decoding.speculation.proposers.pool_draft import PoolDraft
from refimpl.decoding.speculation.proposers.proposer import Proposer
from refimpl.decoding.speculation.proposers.small_model import SmallModel
from refimpl.models.dflash import is_dflash, load_dflash
from refimpl.models.load import load_model
from refimpl.models.model import Model, checked_model
from refimpl.support.errors import KVFlashError, whole_number

NAMED: dict[str, type[Proposer]] = {"ngram": Ngram, "pool": PoolDraft}  # those that need no weights


def load_proposer(
    source: str | os.PathLike[str] | Model, model: Model, *, context_cap: int = CONTEXT_CAP, window: int = 0
) -> Proposer:
    """A proposer for `model`, on its device: "ngram", "pool", a smaller model of its tokenizer, or a DFlash draft.

    `context_cap` is how many of the latest positions a DFlash draft model reads. A `window` above 0 replaces its
    sliding window, and makes every layer but its last a sliding one.
    """
    checked_model(model)
    context_cap = whole_number("context_cap", context_cap, least=1)
    window = whole_number("window", window, least=0)
    if isinstance(source, Model):
        return SmallModel(source, model)
    if not isinstance(source, str | os.PathLike):
        raise KVFlashError(f'a proposer is "ngram", "pool", a folder, a Hugging Face id or a model, not {source!r}')
    if source in NAMED:
        return NAMED[str(source)]()
    if is_dflash(source):
        return DFlash(load_dflash(source, model, window), min(context_cap, model.max_ctx))
    return SmallModel(load_model(source, model.device.name), model)
