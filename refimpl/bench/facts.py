"""Made-up facts to plant in prose, and the prose that the demo plants them in."""

import random
from importlib import resources
from typing import NamedTuple

from refimpl.models.tokenizer import Tokenizer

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


def draw_facts(rng: random.Random, count: int = 1) -> list[Fact]:
    """Facts of different kinds."""
    return [Fact(opening, question, rng.choice(answers)) for opening, question, answers in rng.sample(KINDS, count)]


def story() -> list[str]:
    """The paragraphs of a story written for this project: about 4,000 tokens."""
    return resources.files(__package__).joinpath("story.txt").read_text(encoding="utf-8").strip().split("\n\n")
