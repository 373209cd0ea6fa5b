"""Three tasks after the descriptions in RULER (Hsieh et al., 2024). The wording is ours, so scores are not RULER's."""

import random
import string

from refimpl.bench.workbench.hard_tasks import asking, sown
from refimpl.bench.workbench.texts import Planter, Text

KEYS = ["quiet-falcon", "amber-tunnel", "brisk-meadow", "hollow-ticket", "polar-engine", "velvet-harbor", "rusty-comet"]
NEEDLES, HOPS = 4, 4


def _needles(planter: Planter, length: int, rng: random.Random, keys: list[str]) -> tuple[Text, list[range], list[str]]:
    values = [str(value) for value in rng.sample(range(10**6, 10**7), len(keys))]
    sentences = [f"A serial number of {key} is {value}." for key, value in zip(keys, values, strict=True)]
    return *sown(planter, length, rng, sentences), values


def multi_key(planter: Planter, length: int, rng: random.Random) -> list[Text]:
    """Several needles differ only in their key and value. Each is asked for, with the others as distractors."""
    keys = rng.sample(KEYS, NEEDLES)
    text, sources, values = _needles(planter, length, rng, keys)
    for key, source, value in zip(keys, sources, values, strict=True):
        question, lead = f"What is the serial number of {key}?", f"The serial number of {key} is"
        text.trials.append(asking(planter, "multi-key", question, [source], lead, [value], free=12))
    return [text]


def multi_value(planter: Planter, length: int, rng: random.Random) -> list[Text]:
    """One key has several values, and the reply must give them all."""
    key = rng.choice(KEYS)
    text, sources, values = _needles(planter, length, rng, [key] * NEEDLES)
    question, lead = f"What are all the serial numbers of {key}?", f"The four serial numbers of {key} are"
    return [text._replace(trials=[asking(planter, "multi-value", question, sources, lead, values, free=12 * NEEDLES)])]


def variables(planter: Planter, length: int, rng: random.Random) -> list[Text]:
    """A value is handed down a chain of assignments, and the reply must name every variable that holds it."""
    names = ["".join(rng.sample(string.ascii_uppercase, 5)) for _ in range(1 + HOPS)]
    value = str(rng.randrange(10**4, 10**5))
    assignments = [f"LET {a} = {b}." for a, b in zip(names, [value, *names], strict=False)]
    text, sources = sown(planter, length, rng, assignments)
    question = f"Follow the LET assignments in the text above. Which variables end up with the value {value}?"
    lead = f"The five variables that are assigned the value {value} are"
    return [text._replace(trials=[asking(planter, "variables", question, sources, lead, names, free=8 * len(names))])]
