"""Text to token ids and back, keeping what a user wrote apart from the model's control tokens."""

import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from refimpl.checkpoints.chat_template import Messages, checked_messages, render_chat
from refimpl.support.errors import KVFlashError, token_ids

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
FIRST_MARKER = 0x20000  # rare ideographs, which a template's `trim`, `lower` or `string` leaves alone
REMEMBERED_CHARACTERS = 1 << 23  # of chat turns whose ids are kept
SLICE, TOKENS_PER_CUT = 1 << 15, 32  # a long text is counted in slices; cutting it adds far fewer tokens than this


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two texts have in common at their start."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


class Tokenizer:
    """A vocabulary and its rules, with the chat template and the names of the tokens that the template uses."""

    def __init__(
        self,
        parsing: tokenizers.Tokenizer,
        named_tokens: dict[str, Any],
        chat_template: str | None,
        bos: int | None = None,
        tool_template: str | None = None,
    ) -> None:
        """`named_tokens` has "eos_token": "<|im_end|>" and the like. `bos` is an id that must start every text."""
        self._parsing, self.named_tokens, self.chat_template = parsing, named_tokens, chat_template
        self.tool_template = tool_template  # some checkpoints have another template for a chat with tools
        parsing.no_truncation()
        parsing.no_padding()
        self._added = parsing.get_added_tokens_decoder()
        self._special = {id_: token.content for id_, token in self._added.items() if token.special}
        self._required_bos = [] if bos is None else [bos]
        self._turns: dict[tuple[str, str], array[int]] = {}
        self._remembered = 0

    @property
    def eos_id(self) -> int | None:
        spelling = self.named_tokens.get("eos_token")
        return self.id_of(spelling) if isinstance(spelling, str) else None

    def id_of(self, spelling: str) -> int | None:
        return self._parsing.token_to_id(spelling)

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
        with_tools = self.tool_template and variables.get("tools") is not None
        template = self.tool_template if with_tools else self.chat_template
        if template is None:
            raise KVFlashError("this model has no chat template; give it raw text (--raw)")
        variables = self.named_tokens | variables | {"add_generation_prompt": add_generation_prompt}
        return render_chat(template, messages, **variables)

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> list[int]:
        """A conversation in the model's template. Only the template can produce a special token.

        The exception is those that a message lists as its "control_tokens": ones that the model itself wrote.
        """
        messages, strings = checked_messages(messages), [self.chat_template or "", self.tool_template or ""]
        _map_strings([messages, variables], lambda text, key: strings.append(_checked(text)))
        everything = "".join(strings)
        marker = next(char for char in map(chr, itertools.count(FIRST_MARKER)) if char not in everything)
        messages = [self._break_spellings(each, marker, each.get("control_tokens", ())) for each in messages]
        text = self.render_chat(messages, add_generation_prompt, **self._break_spellings(variables, marker))

        # No token spans the start of a special one, so the text can be encoded, and remembered, in stretches.
        cuts = [match.start() for match in self._spellings.finditer(text) if match[0] in self._clean_cuts]
        ids: list[int] = []
        for start, stop in itertools.pairwise([0, *cuts, len(text)]):
            ids += self._stretch_ids(text[start:stop], marker)
        return _starting_with(self._required_bos, ids)

    def check_length(self, text: str, max_ctx: int) -> None:
        """Refuse a text that cannot fit, having encoded little more of it than does. One that passes may not fit."""
        if len(text) <= max_ctx:
            return
        text, least = text.strip(), 0  # a template may trim it
        for start in range(0, len(text), SLICE):
            (encoding,) = self._parsing.encode_batch_fast([_checked(text[start : start + SLICE])], False, False)
            least += len(encoding) - TOKENS_PER_CUT
            if least > max_ctx:
                about = least * len(text) // min(start + SLICE, len(text))
                raise KVFlashError(f"the text has about {about:,} tokens, and max-ctx is {max_ctx:,}; shorten it")

    def most_bytes(self, max_ctx: int) -> int:
        """No larger file can fit: in UTF-32, a line ending of two characters takes 8 bytes."""
        return 8 * self._longest_token * max_ctx

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """With `special`, special tokens are spelled out rather than dropped."""
        return self._parsing.decode(token_ids(ids, 2**31), skip_special_tokens=not special)

    def special_among(self, ids: Iterable[int]) -> list[int]:
        return sorted(self._special.keys() & set(ids))

    def stream(self, ids: Iterable[int], after: Sequence[int] = (), special: bool = False) -> Iterator[str]:
        """Text as the ids arrive, as it reads after the ids `after`. A character of several tokens comes out whole.

        The library's DecodeStream decodes a run of special tokens again at each one, and cannot be flushed.
        """

        def shown(id_: int) -> bool:
            return (special or id_ not in self._special) and self._parsing.id_to_token(id_) is not None

        # A token's leading space can depend on what precedes it, so the last whole character is decoded along.
        last = list(itertools.islice(filter(shown, reversed(after)), 4))[::-1]
        endings = (last[-count:] for count in range(1, 5))
        before = next((ending for ending in endings if UNFINISHED not in self.decode(ending, special)), [])
        pending: list[int] = []

        def news() -> str:
            return self.decode(before + pending, special)[len(self.decode(before, special)) :]

        for id_ in ids:
            if shown(*token_ids([id_], 2**31)):
                pending.append(id_)
                if (piece := news()) and not piece.endswith(UNFINISHED):
                    yield piece
                    before, pending = pending, []
        if piece := news():
            yield piece

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._parsing.get_vocab()))

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        longest_first = sorted(self._special.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _clean_cuts(self) -> set[str]:
        """The special tokens that are read alike whatever precedes them."""
        tokens = (self._added[id_] for id_ in self._special)
        return {token.content for token in tokens if not (token.lstrip or token.single_word or token.normalized)}

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = tokenizers.Tokenizer(self._parsing.model)  # shared, as a copy of a large one takes seconds
        literal.normalizer, literal.pre_tokenizer = self._parsing.normalizer, self._parsing.pre_tokenizer
        literal.add_tokens([self._added[id_] for id_ in sorted(self._added)])
        literal.encode_special_tokens = True
        return literal

    def _break_spellings(self, value: Any, marker: str, meant: Sequence[int] = ()) -> Any:
        """With `marker` after the first character of every special token that a string spells, but those `meant`."""

        def broken(text: str, key: object) -> str:
            starts, at = set(), 0
            while match := self._spellings.search(text, at):
                if self.id_of(match[0]) not in meant:
                    starts.add(match.start())
                at = match.start() + 1
            if key == "text":  # a part of a message, and the next may finish a spelling that it begins
                end = len(text.rstrip())
                begun = ((name, text.rfind(name[0], max(end - len(name), 0), end)) for name in self._special.values())
                starts |= {start for name, start in begun if start >= 0 and name.startswith(text[start:end])}
            cuts = [0, *(start + 1 for start in sorted(starts)), len(text)]
            return marker.join(text[start:stop] for start, stop in itertools.pairwise(cuts))

        return _map_strings(value, broken)

    def _stretch_ids(self, text: str, marker: str) -> Sequence[int]:
        if (ids := self._turns.get((text, marker))) is None:
            if self._remembered > REMEMBERED_CHARACTERS:
                self._turns, self._remembered = {}, 0
            ids = self._turns[text, marker] = array("I", self._encode_marked(text, marker))
            self._remembered += len(text) + 256  # an entry takes room of its own
        return ids

    def _encode_marked(self, text: str, marker: str) -> list[int]:
        """Between special tokens, whatever holds a marker is encoded again without it, as plain text."""
        encoding = self._parsing.encode(text, add_special_tokens=False)
        if marker not in text:
            return encoding.ids

        def plain(stretch: str, stretch_ids: list[int]) -> list[int]:
            return self.encode(stretch.replace(marker, "")) if marker in stretch else stretch_ids

        ids: list[int] = []
        pending: list[int] = []
        done = 0
        for id_, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_ in self._special and marker not in text[start:stop]:  # the marker itself may be read as <unk>
                ids += [*plain(text[done:start], pending), id_]
                pending, done = [], stop
            else:
                pending.append(id_)
        return ids + plain(text[done:], pending)


def _map_strings(value: Any, change: Callable[[Any, object], Any], key: object = None) -> Any:
    """A copy of nested lists and mappings, with `change(string, its key)` in place of every string."""
    if isinstance(value, str | bytes):
        return change(value, key)
    if isinstance(value, Mapping):
        return {_map_strings(name, change): _map_strings(item, change, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


def _starting_with(prefix: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def _checked(text: str) -> str:
    try:
        str.encode(text)
    except (TypeError, UnicodeEncodeError) as error:
        raise KVFlashError(f"a text must be a string of valid Unicode ({error})") from error
    return text
