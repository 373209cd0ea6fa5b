"""The check for the first lesson: it runs the model in the learner's pool."""

from refimpl.context import Context
from refimpl.course.grading.verdicts import exercise, require
from refimpl.course.village import load_trained, riddle

CHUNK = 16


@exercise
def check_pool(pool: int) -> None:
    require(isinstance(pool, int) and pool % CHUNK == 0, f"a pool holds whole chunks, so give a multiple of {CHUNK}.")
    model, long = load_trained(), riddle(seed=1)
    assert model.tokenizer
    ids = model.tokenizer.encode(long.prompt)
    (context := Context(model, pool, "lru", chunk=CHUNK)).feed(ids)
    kept, fact = context.resident_chunks(), long.position // CHUNK
    said = f"{long.opening} {model.tokenizer.decode(list(context.generate(2)))}"
    require(
        fact in kept, f"it says '{said}' The pool has chunks 0 and {kept[1]} to {kept[-1]}, and the fact is in {fact}."
    )
    require(
        kept[1] == fact, f"it says '{said}' But a smaller pool will do, as this one reaches back to chunk {kept[1]}."
    )
