"""Tasks that a lookahead finds hard: the question does not end the prompt, or the reply needs several places.

Each is a function from a planter, a length and a random generator to texts.
"""

import random

from refimpl.bench.facts import KINDS, MORE_KINDS, Fact, draw_facts
from refimpl.bench.workbench.texts import Planter, Text, Trial
from refimpl.checkpoints.tokenizer import shared_length
from refimpl.paging.settings import LOOKAHEAD, RECENT

INSTRUCTIONS = (
    "Answer in one short, complete sentence. Use only what the text above says, and do not guess. If the text does not "
    "give the answer, say that you could not find it. Do not add any explanation, apology or commentary of your own."
)
SEVERAL = 8  # facts in a list, and at most, questions that come first
RECITED = 320  # tokens
PACKED = ["lantern", "hammock", "harmonica", "telescope", "chisel", "blanket", "kettle", "crossbow", "abacus", "ladder"]


def sown(
    planter: Planter, length: int, rng: random.Random, sentences: list[str], first: str = ""
) -> tuple[Text, list[range]]:
    """A user's turn that opens with `first` and holds the sentences in order, and the positions of each."""
    encode = planter.tokenizer.encode
    plants = [encode(f" {sentence}") for sentence in sentences]
    ids, starts, _ = planter.sow(rng, length, planter.chat_opening + encode(first), plants)
    return Text(ids, [], []), [range(start, start + len(plant)) for start, plant in zip(starts, plants, strict=True)]


def asking(
    planter: Planter, task: str, question: str, sources: list[range], lead: str, answers: list[str], free: int
) -> Trial:
    """A reply that starts with `lead` and then runs free."""
    prompt, source = planter.closing(question), [position for source in sources for position in source]
    return Trial(task, prompt, planter.tokenizer.encode(lead), source, free=free, answers=answers)


def instructed(planter: Planter, length: int, rng: random.Random) -> list[Text]:
    """Each fact is asked three ways: plainly; with instructions after it; and so, but without the question's length."""
    facts = draw_facts(rng, planter.recipe.facts, KINDS + MORE_KINDS)
    (ids, _, _), sources = sown(planter, length, rng, [fact.sentence for fact in facts])
    trials = []
    for fact, source in zip(facts, sources, strict=True):
        reply, spans = _reply(planter, [fact])
        plain, wordy = planter.closing(fact.question), planter.closing(f"{fact.question} {INSTRUCTIONS}")
        for task, question in [("short", plain), ("instructed", wordy), ("instructed-unknown", wordy)]:
            lookahead = True if task == "instructed-unknown" else len(question)
            trials.append(Trial(task, ids[-LOOKAHEAD:] + question, reply, source[-2:-1], None, lookahead, spans))
    return [Text(ids[:-LOOKAHEAD], trials, [])]


def question_first(planter: Planter, length: int, rng: random.Random) -> list[Text]:
    facts, texts = draw_facts(rng, min(planter.recipe.facts, SEVERAL), KINDS + MORE_KINDS), []
    for index, fact in enumerate(facts):
        first = f"Read the text below, and then answer this. {fact.question}\n\n"
        (ids, _, _), sources = sown(planter, length, rng, [fact.sentence for fact in facts], first)
        (reply, spans), prompt = _reply(planter, [fact]), ids[-LOOKAHEAD:] + planter.closing("")
        trial = Trial("question-first", prompt, reply, sources[index][-2:-1], spans=spans)
        texts.append(Text(ids[:-LOOKAHEAD], [trial], []))
    return texts


def list_all(planter: Planter, length: int, rng: random.Random) -> list[Text]:
    facts = draw_facts(rng, SEVERAL, KINDS + MORE_KINDS)
    text, sources = sown(planter, length, rng, [fact.sentence for fact in facts])
    prompt = planter.closing("Eight sentences in the text above have nothing to do with the story. List them all.")
    reply, spans = _reply(planter, facts)
    return [text._replace(trials=[Trial("list-all", prompt, reply, [source[-2] for source in sources], spans=spans)])]


def numbered(planter: Planter, length: int, rng: random.Random) -> list[Text]:
    """The reply is given the first item, and must go on by itself."""
    things = rng.sample(PACKED, 1 + SEVERAL)
    items = [f"\n\nItem {number}: {thing}\n\n" for number, thing in enumerate(things, start=1)]
    text, sources = sown(planter, length, rng, items)
    question, lead = "Write out the whole packing list, item by item.", f"Item 1: {things[0]}\nItem 2:"
    free = sum(map(len, sources[1:])) + SEVERAL
    return [text._replace(trials=[asking(planter, "numbered", question, sources[1:], lead, things[1:], free)])]


def recite(planter: Planter, length: int, rng: random.Random) -> list[Text]:
    """A stretch of the text starts again at its end. Each further token counts."""
    ids, _, _ = planter.sow(rng, length, planter.opening, [])
    start = planter.places(rng, length, len(planter.opening), [RECENT + RECITED])[0].start
    source, spans = range(start + RECENT, start + RECENT + RECITED), [range(at, at + 1) for at in range(RECITED)]
    trial = Trial("recite", ids[start : source.start], ids[source.start : source.stop], source, spans=spans)
    return [Text(ids, [trial], [])]


def _reply(planter: Planter, facts: list[Fact]) -> tuple[list[int], list[range]]:
    """The facts' sentences, a line each, and where each answer is in them."""
    encode, reply, spans = planter.tokenizer.encode, list[int](), []
    for fact in facts:
        reply += encode("\n") if reply else []
        sentence = encode(fact.sentence)
        spans.append(range(len(reply) + shared_length(sentence, encode(fact.opening)), len(reply) + len(sentence) - 1))
        reply += sentence
    return reply, spans
