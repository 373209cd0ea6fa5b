"""A user's own questions, from a JSON Lines file, and the usual scores for short answers."""

import json
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from refimpl.bench.workbench.texts import Text, Trial, longest
from refimpl.models.model import Model
from refimpl.prompts import split_question, user_turn
from refimpl.support.errors import KVFlashError
from refimpl.support.text_files import checked_text, read_text

SPELLINGS = {  # LongBench's come first
    "document": ("context", "document", "text"),
    "question": ("input", "question", "query"),
    "answers": ("answers", "answer", "outputs"),
}


class Question(NamedTuple):
    where: str  # its file and line
    document: str
    question: str
    answers: list[str]  # any one of them is right


def read_questions(path: str) -> list[Question]:
    lines = enumerate(read_text(path).split("\n"), start=1)
    if not (questions := [_parsed(f"{path}, line {number}", line) for number, line in lines if line.strip()]):
        raise KVFlashError(f"{path} holds no question")
    return questions


def _parsed(where: str, line: str) -> Question:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise KVFlashError(f"{where} is not JSON ({getattr(error, 'msg', error)}); write one object a line") from error
    if not isinstance(entry, dict):
        raise KVFlashError(f"{where} must be a JSON object")
    document, question, answers = (_field(where, entry, names) for names in SPELLINGS.values())
    answers = answers if isinstance(answers, list) else [answers]
    if not (isinstance(document, str) and isinstance(question, str) and (document + question).strip()):
        raise KVFlashError(f"{where}: the context and the question must be strings, and not both empty")
    if not answers or not all(type(answer) in (str, int, float) for answer in answers):
        raise KVFlashError(f"{where}: the answers must be a string, a number, or a list of at least one of those")
    return Question(where, checked_text(document, where), checked_text(question, where), [*map(str, answers)])


def _field(where: str, entry: dict[str, Any], names: tuple[str, ...]) -> Any:
    if (name := next((name for name in names if name in entry), None)) is None:
        raise KVFlashError(f"{where} has no {' or '.join(names)}")
    return entry[name]


def text_of(question: Question, model: Model, max_tokens: int, probed: int) -> Text:
    """As `kvflash generate` would ask it. The last `probed` tokens are left for the trial."""
    if (tokenizer := model.tokenizer) is None or tokenizer.chat_template is None:
        raise KVFlashError(f"{model.name} needs a tokenizer and a chat template to be asked questions")

    def encode(words: str) -> list[int]:
        return tokenizer.encode_chat([user_turn(question.document, words)], enable_thinking=False)

    ids = encode(question.question)
    lookahead = len(ids) - split_question(ids, encode) if question.question else True
    split = max(len(ids) - probed, 1)
    trial = Trial("questions", ids[split:], [], lookahead=lookahead, free=max_tokens, answers=question.answers)
    if longest(text := Text(ids[:split], [trial], [])) > model.max_ctx:
        raise KVFlashError(
            f"{question.where} is {longest(text):,} tokens with its answer, and this model reads {model.max_ctx:,}"
        )
    return text


def _words(text: str) -> list[str]:
    """In lower case, without punctuation and articles, as SQuAD compares them."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def exact_match(reply: str, answers: Sequence[str]) -> bool:
    return any(_words(reply) == _words(answer) for answer in answers)


def f1(reply: str, answers: Sequence[str]) -> float:
    """The harmonic mean of precision and recall over words, against the nearest answer."""
    given, wanted = Counter(_words(reply)), [Counter(_words(answer)) for answer in answers]
    return max(2 * (given & each).total() / (given + each).total() if given + each else 1.0 for each in wanted)
