"""How many fresh questions each trained model answers. Run: python -m refimpl.course.village.score"""

from refimpl.context import Context
from refimpl.course.village import NAMES, Riddle, load_trained, riddle
from refimpl.models.model import Model
from refimpl.support.display import table

ARMS = {"full cache": (None, None), "exact": (160, None)} | {name: (160, name) for name in ("scan", "qk", "lru")}


def reply(model: Model, asked: Riddle, arm: str) -> str:
    assert model.tokenizer
    pool, policy = ARMS[arm]
    context = Context(model, pool, policy, chunk=16)
    context.feed(model.tokenizer.encode(asked.prompt), lookahead=asked.question_length)
    return model.tokenizer.decode(list(context.generate(2)))


if __name__ == "__main__":
    riddles, rows = [riddle(seed) for seed in range(1000, 1100)], []
    for name in NAMES:
        model = load_trained(name)
        rows.append(
            [name, *(str(sum(each.is_answered_by(reply(model, each, arm)) for each in riddles)) for arm in ARMS)]
        )
    print(table(["", *ARMS], rows))
