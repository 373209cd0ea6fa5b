"""Text to token ids and back, keeping what a user wrote apart from the model's control tokens."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from refimpl.errors import KVFlashError, token_ids
from refimpl.models.chat_template import Messages, render_chat
from refimpl.models.config import read_json

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two texts have in common at their start."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


class Tokenizer:
    """tokenizer.json, with the chat template and the token names that lie beside it."""

    def __init__(self, folder: Path, bos: int | None = None) -> None:
        """`bos` is an id that must start every text, whether or not tokenizer.json or the template adds it."""
        try:
            self._parsing = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise KVFlashError(f"{folder / 'tokenizer.json'} is damaged ({error}); download it again") from error
        self._parsing.no_truncation()
        self._parsing.no_padding()
        added = self._parsing.get_added_tokens_decoder()
        self._special = {id_: token.content for id_, token in added.items() if token.special}
        self._required_bos = [] if bos is None else [bos]

        settings_file = folder / "tokenizer_config.json"
        settings = read_json(settings_file) if settings_file.is_file() else {}
        self.named_tokens = {  # "eos_token": "<|im_end|>" and the like, which templates refer to
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.chat_template = _read_template(folder, settings)

    @property
    def eos_id(self) -> int | None:
        spelling = self.named_tokens.get("eos_token")
        return self._parsing.token_to_id(spelling) if isinstance(spelling, str) else None

    def encode(self, text: str) -> list[int]:
        """Plain text. Nothing is added, and the spelling of a special token stays text."""
        return self._literal.encode(_checked(text), add_special_tokens=False).ids

    def encode_raw(self, text: str) -> list[int]:
        """A whole prompt, special tokens as spelled, starting with the model's BOS (if it has one) exactly once."""
        ids = self._parsing.encode(_checked(text), add_special_tokens=False).ids
        probe = self._parsing.encode("a")
        added = [id_ for id_, mask in zip(probe.ids[:1], probe.special_tokens_mask, strict=False) if mask]
        return _starting_with(self._required_bos or added, ids)

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """What `encode_raw` gives, and the range of characters that each id stands for. An added BOS has none."""
        ids, spans = self.encode_raw(text), self._parsing.encode(text, add_special_tokens=False).offsets
        return ids, [(0, 0)] * (len(ids) - len(spans)) + spans

    @cached_property
    def fingerprint(self) -> int:
        """Within one process, equal for tokenizers whose ids mean the same."""
        return hash(frozenset(self._parsing.get_vocab().items()))

    def render_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        if self.chat_template is None:
            raise KVFlashError("this model has no chat template; give it raw text (--raw)")
        variables = self.named_tokens | variables | {"add_generation_prompt": add_generation_prompt}
        return render_chat(self.chat_template, messages, **variables)

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> list[int]:
        """A conversation in the model's template. Only the template can produce a special token.

        The exception is those that a message lists as its "control_tokens": ones that the model itself wrote.
        """
        contents = "".join(_checked(message["content"]) for message in messages)
        marker = next(char for char in map(chr, itertools.count(0xF0000)) if char not in contents)
        broken = [{**message, "content": self._break_spellings(message, marker)} for message in messages]
        text = self.render_chat(broken, add_generation_prompt, **variables)
        encoding = self._parsing.encode(text, add_special_tokens=False)

        # Between special tokens, any stretch that holds a marker is encoded again without it, as plain text.
        def plain(stretch: str, stretch_ids: list[int]) -> list[int]:
            return self.encode(stretch.replace(marker, "")) if marker in stretch else stretch_ids

        ids: list[int] = []
        pending: list[int] = []
        done = 0
        for id_, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_ in self._special:
                ids += [*plain(text[done:start], pending), id_]
                pending, done = [], stop
            else:
                pending.append(id_)
        return _starting_with(self._required_bos, ids + plain(text[done:], pending))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """With `special`, special tokens are spelled out rather than dropped."""
        return self._parsing.decode(token_ids(ids, 2**31), skip_special_tokens=not special)

    def special_among(self, ids: Iterable[int]) -> list[int]:
        return sorted(self._special.keys() & set(ids))

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as the ids arrive. A character that spans several tokens comes out whole."""
        before: list[int] = []  # decoded along, because a token's leading space can depend on what precedes it
        pending: list[int] = []
        for id_ in ids:
            pending.append(id_)
            piece = self.decode(before + pending)[len(self.decode(before)) :]
            if piece and not piece.endswith(UNFINISHED):
                yield piece
                before, pending = pending, []
        if piece := self.decode(before + pending)[len(self.decode(before)) :]:
            yield piece

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = tokenizers.Tokenizer.from_str(self._parsing.to_str())
        literal.encode_special_tokens = True
        return literal

    def _break_spellings(self, message: Mapping[str, Any], marker: str) -> str:
        """The message's content, with `marker` after the first character of every special token's spelling."""
        text, meant = message["content"], message.get("control_tokens", ())
        present = [re.escape(name) for id_, name in self._special.items() if name in text and id_ not in meant]
        return re.sub(f"(?=(?:{'|'.join(present)}))(.)", rf"\1{marker}", text, flags=re.DOTALL) if present else text


def _starting_with(prefix: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def _checked(text: str) -> str:
    try:
        str.encode(text)
    except (TypeError, UnicodeEncodeError) as error:
        raise KVFlashError(f"a text must be a string of valid Unicode ({error})") from error
    return text


def _read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    path = folder / "chat_template.jinja"
    if path.is_file():
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise KVFlashError(f"{path} is damaged or unreadable ({error}); download it again") from error
    template = settings.get("chat_template")
    if isinstance(template, list):  # several, by name
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
    if not isinstance(template, str | None):
        raise KVFlashError(f"chat_template in {folder / 'tokenizer_config.json'} must be a string")
    return template
