"""A text to test on: real prose with things planted in it, and the trials that ask for them at its end."""

import argparse
import random
from dataclasses import dataclass
from typing import NamedTuple

from refimpl.bench.facts import KINDS, MORE_KINDS, Fact, draw_facts, draw_lookalikes
from refimpl.errors import KVFlashError, whole_number
from refimpl.models.model import Model
from refimpl.models.tokenizer import UNFINISHED, shared_length
from refimpl.paging.settings import LOOKAHEAD, Settings

COPY_GIVEN, COPY_SCORED = 32, 16  # tokens of a copy probe
PASSAGE = 64  # tokens of plain prose that are scored after each reselect
SPARE_TOKENS = 3  # an answer may take this many more tokens than it had in the text
COUNTS = {  # of each task in one text: the default, the most, and what it is
    "facts": (16, len(KINDS + MORE_KINDS), "unlike facts, each asked in a chat turn"),
    "decoys": (2, 4, "facts asked among twice as many that are worded alike"),
    "copies": (4, 64, "copy probes"),
    "passages": (3, 64, "passages of plain prose"),
}


class Trial(NamedTuple):
    task: str  # "fact", "decoy", "copy" or "prose"
    prompt: list[int]  # follows the text, and is fed with a lookahead
    expected: list[int]  # what should follow the prompt
    source: range = range(0)  # the positions in the text that hold it
    fact: Fact | None = None


class Text(NamedTuple):
    ids: list[int]
    trials: list[Trial]  # each follows the text on its own
    passages: list[Trial]  # these follow the text one after another


@dataclass(frozen=True)
class Recipe:
    facts: int
    decoys: int
    copies: int
    passages: int
    depths: tuple[float, float] | None  # shares of the text; None is all that the largest pool evicts
    largest_pool: int


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder, or its Hugging Face id")
    parser.add_argument("--filler", required=True, metavar="FILE", help="real prose, such as a novel")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add = parser.add_argument_group("in each text").add_argument
    for name, (default, _, meaning) in COUNTS.items():
        add(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    add("--depths", type=float, nargs=2, metavar=("FROM", "TO"), help="where to plant, from 0 to 1 (default: evicted)")


def recipe_from(args: argparse.Namespace, largest_pool: int) -> Recipe:
    for name, (_, most, _) in COUNTS.items():
        if whole_number(f"--{name}", getattr(args, name), least=0) > most:
            raise KVFlashError(f"--{name} can be {most} at most; for more trials, use more seeds")
    if not any(getattr(args, name) for name in COUNTS):
        raise KVFlashError(f"there is nothing to measure; raise one of --{', --'.join(COUNTS)}")
    if args.depths and not 0 <= args.depths[0] < args.depths[1] <= 1:
        raise KVFlashError(f"--depths must rise, from 0 to 1, and {args.depths[0]} {args.depths[1]} do not")
    depths = (args.depths[0], args.depths[1]) if args.depths else None
    return Recipe(args.facts, args.decoys, args.copies, args.passages, depths, largest_pool)


class Planter:
    def __init__(self, model: Model, filler: str, recipe: Recipe) -> None:
        if model.tokenizer is None:
            raise KVFlashError(f"{model.name} has no tokenizer.json, so it cannot read the filler")
        self.model, self.tokenizer, self.recipe = model, model.tokenizer, recipe
        self.filler = self.tokenizer.encode(filler)
        if not recipe.facts + recipe.decoys:
            self.opening = self.tokenizer.encode_raw("")
        elif self.tokenizer.chat_template is None:
            raise KVFlashError(f"{model.name} has no chat template to ask a question in; use --facts 0 --decoys 0")
        else:
            self.opening = self._turn("A")[: shared_length(self._turn("A"), self._turn("B"))]

    def text(self, length: int, seed: int) -> Text:
        """Exactly `length` tokens. The seed chooses the stretch of filler, what is planted, and where."""
        rng = random.Random(seed)
        plants = self._plants(rng)
        places = self._places(rng, length, [len(plant) for plant, _ in plants])
        needed = length + self.recipe.passages * (LOOKAHEAD + PASSAGE)
        if len(self.filler) < needed:
            raise KVFlashError(
                f"the filler is {len(self.filler):,} tokens long, and a text of {length:,} with its passages needs "
                f"{needed:,}; give a longer file or a shorter length"
            )
        prose = iter(self.filler[rng.randrange(len(self.filler) - needed + 1) :])

        ids, trials = list(self.opening), []
        for (plant, trial), place in zip(plants, places, strict=True):
            while len(ids) < place.start or (len(ids) < place.stop and not self._ends_sentence(ids[-1])):
                ids.append(next(prose))
            if trial is not None:
                trials.append(trial._replace(source=range(len(ids) + trial.source.start, len(ids) + trial.source.stop)))
            ids += plant
        ids += [next(prose) for _ in range(length - len(ids))]
        passages = [
            Trial("prose", [next(prose) for _ in range(LOOKAHEAD)], [next(prose) for _ in range(PASSAGE)])
            for _ in range(self.recipe.passages)
        ]
        text = Text(ids, trials, passages)
        if longest(text) > self.model.max_ctx:
            raise KVFlashError(
                f"a text of {length:,} tokens is {longest(text):,} with what follows it, beyond this model's limit of "
                f"{self.model.max_ctx:,}; use a length of {self.model.max_ctx - longest(text) + length:,} or less"
            )
        return text

    def _plants(self, rng: random.Random) -> list[tuple[list[int], Trial | None]]:
        """In the order of planting, each with its trial, whose `source` counts from the plant's start."""
        recipe, lookalikes = self.recipe, draw_lookalikes(rng, 2 * self.recipe.decoys)
        plants: list[tuple[list[int], Trial | None]] = [
            *(self._fact("fact", fact) for fact in draw_facts(rng, recipe.facts, KINDS + MORE_KINDS)),
            *(self._fact("decoy", fact) for fact in lookalikes[: recipe.decoys]),
            *((self._fact("decoy", fact)[0], None) for fact in lookalikes[recipe.decoys :]),
            *(self._copy(rng) for _ in range(recipe.copies)),
        ]
        rng.shuffle(plants)
        return plants

    def _fact(self, task: str, fact: Fact) -> tuple[list[int], Trial]:
        encode = self.tokenizer.encode
        plant = encode(f" {fact.sentence}")
        answer = range(shared_length(plant, encode(f" {fact.opening}")), len(plant) - 1)
        prompt = encode("\n\n") + self._turn(fact.question)[len(self.opening) :] + encode(fact.opening)
        return plant, Trial(task, prompt, plant[answer.start : answer.stop], answer, fact)

    def _copy(self, rng: random.Random) -> tuple[list[int], Trial]:
        plant: list[int] = []
        while len(plant) < COPY_GIVEN + COPY_SCORED:
            id_ = rng.randrange(self.model.vocab_size)
            if (piece := self.tokenizer.decode([id_])) and UNFINISHED not in piece:  # no control token, no lone byte
                plant.append(id_)
        return plant, Trial("copy", plant[:COPY_GIVEN], plant[COPY_GIVEN:], range(COPY_GIVEN, len(plant)))

    def _places(self, rng: random.Random, length: int, sizes: list[int]) -> list[range]:
        """Evenly spread, with a random shift. Each plant goes at the first sentence end in its range, or at its end."""
        first = max(Settings.sinks * Settings.chunk, len(self.opening))
        last = length - self.recipe.largest_pool
        if self.recipe.depths is not None:
            first, stop = max(first, int(self.recipe.depths[0] * length)), int(self.recipe.depths[1] * length)
            if stop > last:
                raise KVFlashError(
                    f"a pool of {self.recipe.largest_pool:,} still holds depth {self.recipe.depths[1]} of {length:,} "
                    "tokens, so there would be nothing to recall; lower --depths or the pool"
                )
            last = stop
        gap = (last - first - sum(sizes)) // max(len(sizes), 1)
        if gap < 1:
            raise KVFlashError(
                f"a text of {length:,} tokens in a pool of {self.recipe.largest_pool:,} leaves {max(last - first, 0):,}"
                f" evicted tokens to plant in, and the plants take {sum(sizes):,}; raise the length or plant fewer"
            )
        slots = [first + index * gap + sum(sizes[:index]) for index in range(len(sizes))]
        return [range(slot + rng.randrange(gap // 2 + 1), slot + gap) for slot in slots]

    def _turn(self, content: str) -> list[int]:
        return self.tokenizer.encode_chat([{"role": "user", "content": content}], enable_thinking=False)

    def _ends_sentence(self, id_: int) -> bool:
        return self.tokenizer.decode([id_]).endswith((".", "\N{IDEOGRAPHIC FULL STOP}"))


def longest(text: Text) -> int:
    """The most tokens that a context holds during this text's trials."""
    asked = [len(trial.prompt) + len(trial.expected) + SPARE_TOKENS for trial in text.trials]
    return len(text.ids) + max([*asked, sum(len(trial.prompt) + len(trial.expected) for trial in text.passages)])
