"""A Llama of one layer and one head, built by hand to do one thing: asked "cat?", it finds "cat=red" and says "red".

Its head has two parts, as many real heads do. In the dimensions that RoPE hardly turns, a question's query matches
the key of its fact. In one that RoPE does turn, all queries and keys agree, which favours recent tokens.
"""

from typing import Any, NamedTuple

import numpy as np

from refimpl.context import Context
from refimpl.course.tiny_models import model_from
from refimpl.models.model import Model
from refimpl.ops import hadamard

PETS = ["cat", "dog", "hen", "owl", "fox", "bee", "elk", "eel"]
COLOURS = ["red", "blue", "green", "pink", "grey", "gold"]
FILLERS = [f"word{number}" for number in range(900)]
QUESTIONS, FACTS = [f"{pet}?" for pet in PETS], [f"{pet}={colour}" for pet in PETS for colour in COLOURS]
WORDS = ["unknown", *COLOURS, *QUESTIONS, *FACTS, *FILLERS]
ID = {word: number for number, word in enumerate(WORDS)}

POOL: dict[str, Any] = {"pool": 24, "chunk": 4, "sinks": 1, "tail": 1}  # of its 6 blocks, 3 are open to competition

WIDTH, HEAD = 32, 32
TOLD, ASKED, CARRIED, SAID = range(0, 8), range(8, 16), range(16, 22), range(22, 28)  # parts of the residual stream
ALWAYS, PADDING = 28, 29
SLOW, FAST = [12, 13, 14, 15, 28, 29, 30, 31], 3  # dimensions of the head: 1e-6 radians a token or less, and 0.03


class Story(NamedTuple):
    ids: list[int]
    question: int
    answer: int
    position: int  # of the fact that is asked for


def story(length: int, seed: int = 0) -> Story:
    """Filler with four facts in its first half. The question is about the earliest."""
    rng = np.random.default_rng(seed)
    words = [FILLERS[number] for number in rng.integers(len(FILLERS), size=length)]
    places = 4 * np.sort(rng.choice(np.arange(1, length // 8), 4, replace=False)) + 1
    for place, pet in zip(places, rng.permutation(PETS), strict=False):
        words[place] = f"{pet}={rng.choice(COLOURS)}"
    pet, colour = words[places[0]].split("=")
    return Story([ID[word] for word in words], ID[f"{pet}?"], ID[colour], int(places[0]))


def recall(policy: object, length: int, trials: int = 24) -> float:
    """The share of stories of this length whose question the model answers, in a pool of 6 blocks."""
    context, right = Context(lookup_model(), policy=policy, batch=32, **POOL), 0
    for seed in range(trials):
        ids, question, answer, _ = story(length, seed)
        context.reset()
        context.feed(ids)
        right += int(context.feed([question], lookahead=True).argmax()) == answer
    return right / trials


def lookup_model() -> Model:
    q, k, v, o = np.zeros((4, HEAD, WIDTH))
    q[SLOW, ASKED], k[SLOW, TOLD] = 40, 1  # a match is worth 40 * 8 / sqrt(32), about 57
    q[FAST, ALWAYS], k[FAST, ALWAYS] = 40, 2.5  # and being near up to 18
    v[range(6), CARRIED] = o[SAID, range(6)] = 1
    lm_head = np.zeros((len(WORDS), WIDTH))
    lm_head[[ID[colour] for colour in COLOURS], SAID], lm_head[ID["unknown"], ALWAYS] = 10, 5

    layer, ones = "model.layers.0", np.ones(WIDTH)
    weights = {"model.embed_tokens.weight": _embedding(), "model.norm.weight": ones, "lm_head.weight": lm_head}
    weights |= {f"{layer}.self_attn.{name}_proj.weight": x for name, x in zip("qkvo", (q, k, v, o), strict=True)}
    weights |= {f"{layer}.{name}_layernorm.weight": ones for name in ("input", "post_attention")}
    weights |= {f"{layer}.mlp.{name}_proj.weight": np.zeros((WIDTH, WIDTH)) for name in ("gate", "up", "down")}
    config = {
        "model_type": "llama", "vocab_size": len(WORDS), "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 4096, "rope_theta": 1e8,
    }  # fmt: skip
    return model_from("the lookup model", config, weights)


def _embedding() -> np.ndarray:
    """[V, E]. Every row is padded to the same length, so that the norm changes none of them."""
    rows, codes = np.zeros((len(WORDS), WIDTH)), np.sign(hadamard(np.eye(len(PETS), dtype=np.float32)))
    for pet, code in zip(PETS, codes, strict=True):
        rows[ID[f"{pet}?"], ASKED] = code
        for colour, carried in zip(COLOURS, CARRIED, strict=True):
            rows[ID[f"{pet}={colour}"], [*TOLD, carried]] = [*code, 1]
    rows[-len(FILLERS) :, TOLD] = np.random.default_rng(0).uniform(-0.3, 0.3, (len(FILLERS), len(TOLD)))
    rows[:, ALWAYS] = 1
    rows[:, PADDING] = np.sqrt(WIDTH - (rows**2).sum(axis=1))
    return rows
