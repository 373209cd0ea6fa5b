"""Putting a document and a question into a prompt, and finding where the question starts among its tokens."""

from collections.abc import Callable
from typing import Any

from refimpl.checkpoints.chat_template import Messages
from refimpl.checkpoints.tokenizer import Tokenizer, shared_length


def user_turn(document: str, question: str) -> dict[str, str]:
    return {"role": "user", "content": "\n\n".join(part for part in (document.rstrip("\n"), question) if part)}


def split_question(ids: list[int], encode: Callable[[str], list[int]], stand_in: str = "\N{SECTION SIGN}") -> int:
    """How many of a prompt's ids come before its question. `encode(words)` is that prompt with another question.

    Counting characters would not do: a template may trim or move the text, and tokens merge across the boundary.
    """
    return shared_length(ids, encode(stand_in))


def opening(tokenizer: Tokenizer, messages: Messages, document: str = "", **variables: Any) -> list[int]:
    """The tokens that the next turn will start with, whatever the user goes on to ask."""

    def encode(question: str) -> list[int]:
        return tokenizer.encode_chat([*messages, user_turn(document, question)], **variables)

    return (ids := encode("a"))[: split_question(ids, encode, stand_in="7")]
