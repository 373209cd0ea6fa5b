"""Before a model's first answer on a GPU, finding out which kernels it needs, so that they compile side by side."""

import gc
from dataclasses import asdict

from refimpl.context import Context
from refimpl.models.model import Model
from refimpl.paging.settings import Settings

USUAL_PROMPT = 40  # tokens, for a chat or a server, which do not know theirs yet


def rehearse(model: Model, settings: Settings, prompt_length: int, lookahead: bool | int = True) -> None:
    """A kernel depends on its batch's width. So this has the prompt's batches, less the repeats of a whole one."""
    width = settings.batch_positions
    length = min(prompt_length, 2 * width + prompt_length % width) if prompt_length > 1 else USUAL_PROMPT

    def read_and_decode() -> None:
        context = Context(model, policy="lru", **asdict(settings))
        context.feed([0] * min(length, settings.max_ctx), lookahead)
        context.reset()
        context.feed([0])
        del context
        gc.collect()  # the real context needs its memory
        model.device.release_idle_memory()

    model.device.compile_ahead(f"{model.name}, {model.arithmetic}, {settings.kv}", read_and_decode)
