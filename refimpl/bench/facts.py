"""Made-up facts to plant in prose, and the prose that the demo plants them in."""

import random
from importlib import resources
from typing import NamedTuple

from refimpl.checkpoints.tokenizer import Tokenizer

# Small models confuse facts that are worded alike, so each of these has its own words.
# (The start of the sentence, the question, possible answers.)
KINDS = [
    ("The password for the harbour gate is", "What is the password for the harbour gate?",
     ["marmalade", "thunderbolt", "porcupine", "saxophone", "avalanche", "cinnamon"]),
    ("The name of the captain's parrot is", "What is the name of the captain's parrot?",
     ["Barnaby", "Cleopatra", "Ferdinand", "Gwendolyn", "Napoleon", "Rosalind"]),
    ("The lucky number of the dentist is", "What is the lucky number of the dentist?",
     ["4172", "9358", "2864", "7531", "6093", "8247"]),
    ("The astronomer was born in the city of", "In which city was the astronomer born?",
     ["Lisbon", "Nairobi", "Helsinki", "Toronto", "Jakarta", "Budapest"]),
    ("The golden trophy is hidden inside the", "Where is the golden trophy hidden?",
     ["piano", "refrigerator", "aquarium", "canoe", "greenhouse", "mattress"]),
    ("The favourite dessert of the mayor is", "What is the favourite dessert of the mayor?",
     ["tiramisu", "cheesecake", "baklava", "meringue", "gingerbread", "sorbet"]),
]  # fmt: skip
MORE_KINDS = [  # for texts that hold many facts at once
    ("The submarine was painted bright", "What colour was the submarine painted?",
     ["purple", "orange", "turquoise", "magenta", "pink", "violet"]),
    ("The instrument that the plumber plays is the", "Which instrument does the plumber play?",
     ["trombone", "banjo", "accordion", "harp", "clarinet", "ukulele"]),
    ("The mascot of the hockey team is a", "What is the mascot of the hockey team?",
     ["giraffe", "lobster", "kangaroo", "flamingo", "walrus", "hedgehog"]),
    ("The observatory was founded in the year", "In which year was the observatory founded?",
     ["1623", "1748", "1957", "1536", "1679", "1714"]),
    ("The ballerina is allergic to", "What is the ballerina allergic to?",
     ["celery", "mustard", "coconut", "garlic", "mushrooms", "pineapple"]),
    ("The robot speaks only", "Which language does the robot speak?",
     ["Portuguese", "Swahili", "Icelandic", "Korean", "Hungarian", "Tamil"]),
    ("The roof of the pagoda is made of", "What is the roof of the pagoda made of?",
     ["titanium", "cork", "porcelain", "rubber", "jade", "aluminium"]),
    ("The librarian collects antique", "What does the librarian collect?",
     ["thimbles", "compasses", "bicycles", "helmets", "kites", "spoons"]),
    ("The volcano festival takes place every", "When does the volcano festival take place?",
     ["February", "November", "October", "April", "January", "December"]),
    ("The inventor of the solar kettle was Professor", "Who invented the solar kettle?",
     ["Okafor", "Lindqvist", "Tanaka", "Moretti", "Kowalski", "Ramirez"]),
    ("The cargo of the blue airship was forty crates of", "What was the cargo of the blue airship?",
     ["umbrellas", "lemons", "candles", "sandals", "walnuts", "pencils"]),
    ("The twin princesses both study", "What do the twin princesses study?",
     ["geology", "architecture", "botany", "economics", "linguistics", "pharmacy"]),
]  # fmt: skip
LOCKERS = ["red", "green", "yellow", "silver", "black", "white", "brown", "grey"]


class Fact(NamedTuple):
    opening: str  # the sentence up to the answer, which the model is also given as the start of its reply
    question: str
    answer: str

    @property
    def sentence(self) -> str:
        return f"{self.opening} {self.answer}."

    def found_in(self, reply: str) -> bool:
        return self.answer.lower() in reply.lower()

    def prompt(self, tokenizer: Tokenizer, document: str) -> list[int]:
        """The document and the question as one chat turn, then the start of the reply."""
        turn = {"role": "user", "content": f"{document}\n\n{self.question}"}
        return tokenizer.encode_chat([turn]) + tokenizer.encode(self.opening)


def draw_facts(rng: random.Random, count: int = 1, kinds: list[tuple[str, str, list[str]]] = KINDS) -> list[Fact]:
    """Facts of different kinds."""
    return [Fact(opening, question, rng.choice(answers)) for opening, question, answers in rng.sample(kinds, count)]


def draw_lookalikes(rng: random.Random, count: int) -> list[Fact]:
    """Facts that differ in one word and their answer, so that each is a decoy for the others."""
    codes = rng.sample(range(1000, 10000), count)
    return [
        Fact(f"The code of the {colour} locker is", f"What is the code of the {colour} locker?", str(code))
        for colour, code in zip(rng.sample(LOCKERS, count), codes, strict=True)
    ]


def story() -> list[str]:
    """The paragraphs of a story written for this project: about 4,000 tokens."""
    return resources.files(__package__).joinpath("story.txt").read_text(encoding="utf-8").strip().split("\n\n")
