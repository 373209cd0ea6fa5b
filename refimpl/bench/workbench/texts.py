"""A text to test on: real prose with things planted in it, and the trials that ask for them at its end."""

import argparse
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from refimpl.bench.facts import KINDS, MORE_KINDS, Fact, draw_facts, draw_lookalikes
from refimpl.checkpoints.tokenizer import UNFINISHED, shared_length
from refimpl.models.model import Model
from refimpl.paging.settings import RECENT, Settings
from refimpl.support.display import note
from refimpl.support.errors import KVFlashError, whole_number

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
    """One question to a context that has read the text."""

    task: str  # a key of the report's TITLES
    prompt: list[int]  # follows the text, and is fed with a lookahead
    expected: list[int]  # what should follow the prompt
    source: Sequence[int] = range(0)  # the positions in the text that hold it
    fact: Fact | None = None
    lookahead: bool | int = True
    # With `spans` or `free`, `expected` is forced through the decoding loop, and the lookahead never sees it.
    spans: Sequence[range] = ()  # of `expected`; each counts if the model predicts all its tokens
    free: int = 0  # tokens that the model then writes by itself
    answers: Sequence[str] = ()  # to be found in those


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


def add_source_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder, or its Hugging Face id")
    parser.add_argument("--filler", required=required, metavar="FILE", help="real prose, such as a novel")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")


def add_text_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    add_source_arguments(parser, required)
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
    """Makes texts from one filler, for one model."""

    def __init__(self, model: Model, filler: str, recipe: Recipe) -> None:
        if model.tokenizer is None:
            raise KVFlashError(f"{model.name} has no tokenizer.json, so it cannot read the filler")
        self.model, self.tokenizer, self.recipe = model, model.tokenizer, recipe
        self.filler = self.tokenizer.encode(filler)
        self.opening = self.chat_opening if recipe.facts + recipe.decoys else self.tokenizer.encode_raw("")

    @cached_property
    def chat_opening(self) -> list[int]:
        """What the chat template puts before the user's words."""
        if self.tokenizer.chat_template is None:
            note(f"{self.model.name} has no chat template, so each question is a line of plain text")
        return self._turn("A")[: shared_length(self._turn("A"), self._turn("B"))]

    def closing(self, question: str) -> list[int]:
        """What follows the document: a blank line, the question, and the template up to the reply."""
        return self.tokenizer.encode("\n\n") + self._turn(question)[len(self.chat_opening) :]

    def text(self, length: int, seed: int) -> Text:
        """Exactly `length` tokens. The seed chooses the stretch of filler, what is planted, and where."""
        rng, passages = random.Random(seed), range(self.recipe.passages)
        plants = self._plants(rng)
        more = len(passages) * (RECENT + PASSAGE)
        ids, starts, prose = self.sow(rng, length, self.opening, [plant for plant, _ in plants], more)
        trials = [
            trial._replace(source=range(start + trial.source[0], start + trial.source[-1] + 1))
            for (_, trial), start in zip(plants, starts, strict=True)
            if trial
        ]
        onward = [Trial("prose", [*islice(prose, RECENT)], [*islice(prose, PASSAGE)]) for _ in passages]
        return fitting(Text(ids, trials, onward), length, self.model)

    def sow(
        self, rng: random.Random, length: int, opening: list[int], plants: list[list[int]], more: int = 0
    ) -> tuple[list[int], list[int], Iterator[int]]:
        """A text of `length` tokens with the plants in it, where each one starts, and `more` tokens of the prose."""
        places = self.places(rng, length, len(opening), [len(plant) for plant in plants])
        if len(self.filler) < length + more:
            raise KVFlashError(
                f"the filler is {len(self.filler):,} tokens long, and a text of {length:,} with its passages needs "
                f"{length + more:,}; give a longer file or a shorter length"
            )
        prose = iter(self.filler[rng.randrange(len(self.filler) - length - more + 1) :])
        ids, starts = list(opening), []
        for plant, place in zip(plants, places, strict=True):
            while len(ids) < place.start or (len(ids) < place.stop and not self._ends_sentence(ids[-1])):
                ids.append(next(prose))
            starts.append(len(ids))
            ids += plant
        return [*ids, *islice(prose, length - len(ids))], starts, prose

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
        prompt = self.closing(fact.question) + encode(fact.opening)
        return plant, Trial(task, prompt, plant[answer.start : answer.stop], answer, fact)

    def _copy(self, rng: random.Random) -> tuple[list[int], Trial]:
        plant: list[int] = []
        while len(plant) < COPY_GIVEN + COPY_SCORED:
            id_ = rng.randrange(self.model.vocab_size)
            if (piece := self.tokenizer.decode([id_])) and UNFINISHED not in piece:  # no control token, no lone byte
                plant.append(id_)
        return plant, Trial("copy", plant[:COPY_GIVEN], plant[COPY_GIVEN:], range(COPY_GIVEN, len(plant)))

    def places(self, rng: random.Random, length: int, opening: int, sizes: list[int]) -> list[range]:
        """Evenly spread, with a random shift. Each plant goes at the first sentence end in its range, or at its end."""
        first = max(Settings.sinks * Settings.chunk, opening)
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
        if self.tokenizer.chat_template is None:  # a base model
            return self.tokenizer.encode_raw("") + self.tokenizer.encode(f"{content}\n")
        return self.tokenizer.encode_chat([{"role": "user", "content": content}], enable_thinking=False)

    def _ends_sentence(self, id_: int) -> bool:
        return self.tokenizer.decode([id_]).endswith((".", "\N{IDEOGRAPHIC FULL STOP}"))


def longest(text: Text) -> int:
    """The most tokens that a context holds during this text's trials."""
    asked = [len(trial.prompt) + len(trial.expected) + max(trial.free, SPARE_TOKENS) for trial in text.trials]
    return len(text.ids) + max([*asked, sum(len(trial.prompt) + len(trial.expected) for trial in text.passages)])


def fitting(text: Text, length: int, model: Model) -> Text:
    if longest(text) > model.max_ctx:
        raise KVFlashError(
            f"a text of {length:,} tokens is {longest(text):,} with what follows it, beyond this model's limit of "
            f"{model.max_ctx:,}; use a length of {model.max_ctx - longest(text) + length:,} or less"
        )
    return text
