"""The language of the tiny trained models: who in a village does what, among remarks on the weather.

    the baker sings . cold rain falls on the hill . what does the baker do ? the baker sings . <end>

Every story deals out its jobs' deeds afresh. So a model cannot learn the answers, and must look them up in the text.
"""

import random
from typing import NamedTuple

JOBS = """actor archer baker banker barber bishop brewer builder butcher butler captain carter clerk cobbler cook cooper
dancer dentist doctor driver farmer fiddler fisher gardener glazier grocer guard hatter hunter jeweller judge king
knight lawyer mason mayor miller miner monk nurse painter pilot piper plumber poet porter potter priest printer queen
ranger saddler sailor scribe shepherd smith soldier tailor tanner teacher thatcher tinker vicar weaver""".split()
DEEDS = """argues bathes blushes bows claps climbs coughs counts crawls cries digs dives draws dreams drinks eats fences
frowns grumbles hides hops hums jokes juggles jumps kneels knits laughs listens marches nods prays reads rests rides
rows runs sews shouts sighs sings skates sleeps smiles sneezes swims waits yawns""".split()
WEATHERS = [
    ["cold", "warm", "grey", "soft", "thin", "heavy", "early", "late"],
    ["rain", "snow", "mist", "wind", "light", "fog", "frost", "smoke"],
    ["falls", "lies", "drifts", "hangs", "settles", "gathers"],
    ["on", "over", "by", "near"],
    ["the"],
    ["hill", "river", "bridge", "church", "mill", "field", "road", "pond", "wood", "barn"],
    ["."],
]
UNKNOWN, END = "<unknown>", "<end>"
WORDS = [UNKNOWN, END, "what", "does", "do", "?", *JOBS, *DEEDS, *(word for choices in WEATHERS for word in choices)]


def fact(job: str, deed: str) -> list[str]:
    return ["the", job, deed, "."]


def question(job: str) -> list[str]:
    return ["what", "does", "the", job, "do", "?"]


def weather(rng: random.Random) -> list[str]:
    return [rng.choice(choices) for choices in WEATHERS]


class Riddle(NamedTuple):
    """A story, and a question on one of its facts. Each word is one token."""

    story: str
    job: str
    deed: str

    @property
    def question(self) -> str:
        return " ".join(question(self.job))

    @property
    def opening(self) -> str:
        """The answer, up to the word that the model must look up."""
        return f"the {self.job}"

    @property
    def answer(self) -> str:
        return " ".join(fact(self.job, self.deed))

    @property
    def prompt(self) -> str:
        return f"{self.story} {self.question} {self.opening}"

    @property
    def question_length(self) -> int:
        """The prompt's words after the story."""
        return len(self.prompt.split()) - len(self.story.split())

    @property
    def position(self) -> int:
        """Of the deed, in the story."""
        return self.story.split().index(self.deed)

    def is_answered_by(self, reply: str) -> bool:
        """`reply` follows the prompt."""
        return reply.split()[:1] == [self.deed]


def riddle(seed: int = 0, words: int = 1000, facts: int = 20) -> Riddle:
    """About this many words. The fact that is asked for lies between a tenth and a half of the way through."""
    rng = random.Random(seed)
    (job, deed), *others = zip(rng.sample(JOBS, facts), rng.sample(DEEDS, facts), strict=True)
    sentences = [fact(*other) for other in others]
    sentences += [weather(rng) for _ in range((words - 4 * facts) // len(WEATHERS))]
    rng.shuffle(sentences)
    sentences.insert(int(len(sentences) * rng.uniform(0.1, 0.5)), fact(job, deed))
    return Riddle(" ".join(word for sentence in sentences for word in sentence), job, deed)
