"""What a context gets for the arguments that its caller leaves out.

The rule: a pool bounds memory and changes no answer. Only a policy that the caller names trades answers for speed.
"""

from dataclasses import replace
from typing import Any, Literal

from refimpl.cache.footprint import WORK_RESERVE, largest_pool
from refimpl.decoding.speculation.proposers.pool_draft import PoolDraft
from refimpl.models.model import Model
from refimpl.ops.types import GPU_DEFAULTS
from refimpl.paging.settings import Settings
from refimpl.sequence import settings_for

APPROXIMATE_POOL = 768  # slots: what "auto" gives a named policy


def sized_settings(
    model: Model, pool: int | Literal["auto"] | None, exact: bool, companions: list[Any], **others: Any
) -> Settings:
    """Settings with the pool sized. In exact mode "auto" is the full cache if it fits, or else the largest pool.

    `companions` are the drafter and the proposer. Any model among them needs room for a pool of the same size.
    """
    if pool != "auto" or not exact:
        return settings_for(model, APPROXIMATE_POOL if pool == "auto" else pool, exact=exact, **others)
    settings = settings_for(model, None, exact=exact, **others)
    if (free := model.device.free_memory()) is None:  # on the CPU, paging would move bytes within one memory
        return settings
    models = [model, *(getattr(each, "model", each) for each in companions)]
    work = WORK_RESERVE * max(settings.batch_positions // GPU_DEFAULTS.batch_positions, 1)
    return replace(
        settings, pool=largest_pool([m.layout for m in models if isinstance(m, Model)], settings, free - work)
    )


def default_proposer(model: Model, settings: Settings) -> PoolDraft | None:
    """The pool drafts in exact mode on a GPU, so one streamed copy serves several tokens. The CPU has no such wait."""
    return PoolDraft() if settings.exact and settings.pool and model.device.name != "cpu" else None


def default_policy(settings: Settings, proposer: object) -> str:
    """In exact mode the resident chunks matter only to a draft that reads them. Otherwise no scores are needed."""
    if not settings.exact:
        return "scan"
    return "attention" if isinstance(proposer, PoolDraft) else "lru"
