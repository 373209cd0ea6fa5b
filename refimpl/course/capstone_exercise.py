"""The check for the capstone's engine: each method alone, and then all together on the trained models."""

from collections.abc import Iterator

import numpy as np

from refimpl.course.engine_frame import Frame
from refimpl.course.grading.verdicts import exercise, require
from refimpl.course.plain_cache import PlainCache, attention
from refimpl.course.village import NAMES, load_trained, riddle


def _streamed(keys: np.ndarray, values: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    buffer = np.empty((2, size, *keys.shape[1:]), np.float32)
    for start in range(0, len(keys), size):
        rows = min(size, len(keys) - start)
        buffer[:, :rows] = keys[start : start + size], values[start : start + size]
        yield buffer[0, :rows], buffer[1, :rows]


def _check_pager(engine: Frame) -> None:
    engine.pool[:] = np.random.default_rng(0).standard_normal(engine.pool.shape)
    engine.block_of, engine.position, before = {0: 0, 1: 2, 2: 1}, 9 * engine.chunk, engine.pool.copy()
    for chunk in (1, 2):
        engine.page_out(chunk)
    require(engine.block_of == {0: 0}, "`page_out` must take the chunk out of `block_of`.")
    require({1, 2} <= engine.host.keys(), "`page_out` must keep the chunk in `host`.")
    engine.pool[1:] = np.nan
    require(np.array_equal(engine.host[1], before[2]), "the host needs a copy of the block, as the block is reused.")
    engine.page_in(1)
    require(engine.block_of == {0: 0, 1: 1}, "`page_in` takes `free_block()`, and notes it in `block_of`.")
    require(np.array_equal(engine.pool[1], before[2]), "`page_in` must bring back all of the block, bit for bit.")


def _check_attention(engine: Frame) -> None:
    for heads, kv_heads, rows, size, scale, hint in [
        (4, 2, 3, 4, 0.5, "There is one piece here. This is Models 1's attention."),
        (6, 2, 10, 4, 0.3, "Use each piece before asking for the next, and weigh it by its share of the mass."),
        (2, 1, 9, 3, 300.0, "The scores lie hundreds apart here. Work with logarithms, as np.logaddexp does."),
    ]:
        rng = np.random.default_rng(rows)
        q, (keys, values) = rng.standard_normal((heads, 8), np.float32), rng.standard_normal((2, rows, kv_heads, 8))
        with np.errstate(all="ignore"):
            given = engine.attend_to(q, _streamed(keys, values, size), scale)
        right = attention(q, keys, values, scale)
        require(np.shape(given) == q.shape and np.allclose(given, right, atol=1e-3), f"`attend_to` is off. {hint}")


@exercise
def check_engine(kind: type[Frame]) -> None:
    models = {name: load_trained(name) for name in NAMES}
    _check_pager(kind(models["qwen"], blocks=4))
    _check_attention(kind(models["qwen"], blocks=4))
    for seed, (name, model) in enumerate(models.items()):
        asked = riddle(seed, words=220, facts=12)
        assert model.tokenizer
        question, full = f"{asked.question} {asked.opening}", PlainCache(model)
        logits = [full.run(token) for token in model.tokenizer.encode(asked.prompt)]

        (exact := kind(model, blocks=5, exact=True)).feed(asked.prompt)
        require(
            np.allclose(exact.logits, logits[-1], atol=1e-3),
            f"in exact mode, {name}'s logits are not the full cache's.",
        )
        (fast := kind(model, blocks=5)).feed(asked.story)
        fast.recall_for(question)
        fast.feed(question)
        said, chunk = f"{asked.opening} {fast.write(2)}", asked.position // fast.chunk
        hint = "A chunk's mean key blurs its one sharp key. Score a chunk by the attention that it would get."
        require(
            said == asked.answer, f"{name} says '{said}' The fact is in chunk {chunk}, which is not recalled. {hint}"
        )
        print(f"{name}: {asked.question} {said}   (from chunks {sorted(fast.block_of)})")
