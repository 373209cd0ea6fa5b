"""Text to token ids and back, keeping what a user wrote apart from the model's markers."""

import itertools
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from refimpl.checkpoints.chat_template import Messages, checked_messages, render_chat
from refimpl.checkpoints.markers import TAG, Spellings, marker_tokens, tag_offsets, tagged_at, untagged
from refimpl.support.errors import KVFlashError, token_ids

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
REMEMBERED_CHARACTERS = 1 << 23  # of chat turns whose ids are kept
SLICE, TOKENS_PER_CUT = 1 << 15, 32  # a long text is counted in slices; cutting it adds far fewer tokens than this


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two texts have in common at their start."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


class Encoded(NamedTuple):
    ids: list[int]
    spans: list[tuple[int, int]]  # the range of characters that each id stands for

    def extend(self, more: "Encoded") -> None:
        self.ids.extend(more.ids)
        self.spans.extend(more.spans)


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
        self.markers = marker_tokens(self._added)  # their spellings, by id
        self._required_bos = [] if bos is None else [bos]
        self._turns: dict[str, array[int]] = {}
        self._remembered = 0
        self._slice_lengths: dict[str, int] = {}

    @property
    def eos_id(self) -> int | None:
        spelling = self.named_tokens.get("eos_token")
        return self.id_of(spelling) if isinstance(spelling, str) else None

    def id_of(self, spelling: str) -> int | None:
        return self._parsing.token_to_id(spelling)

    def encode(self, text: str) -> list[int]:
        """Plain text. Nothing is added, and the spelling of a marker stays text."""
        return self._encode_plain(_checked(text)).ids

    def encode_raw(self, text: str) -> list[int]:
        """A whole prompt, markers as spelled, starting with the model's BOS (if it has one) exactly once."""
        ids = self._parsing.encode(_checked(text), add_special_tokens=False).ids
        return _starting_with(self._bos, ids)

    def encode_with_spans(self, tagged: str) -> tuple[list[int], list[tuple[int, int]]]:
        """A whole prompt's ids, and the characters of its untagged text that each stands for. An added BOS has none."""
        own, spans = self._encode_tagged(tagged)
        ids = _starting_with(self._bos, own)
        return ids, [(0, 0)] * (len(ids) - len(own)) + spans

    @cached_property
    def fingerprint(self) -> int:
        """Within one process, equal for tokenizers whose ids mean the same."""
        return hash(frozenset(self._parsing.get_vocab().items()))

    def render_tagged(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        """A conversation in the model's template, as a tagged text. Only the template can produce a marker.

        The exception is a message with "marker_offsets": the places in its content where the model itself wrote one.
        """
        with_tools = self.tool_template and variables.get("tools") is not None
        template = self.tool_template if with_tools else self.chat_template
        if template is None:
            raise KVFlashError("this model has no chat template; give it raw text (--raw)")
        messages = checked_messages(messages)
        for text in strings_in([messages, variables]):
            _checked(text)
        for message in messages:
            if offsets := message.pop("marker_offsets", None):
                message["content"] = tagged_at(message["content"], offsets)
        named = {
            name: self.tag(token) if isinstance(token, str) else token for name, token in self.named_tokens.items()
        }
        variables = named | variables | {"add_generation_prompt": add_generation_prompt}
        return self._spellings.settle_roles(render_chat(self._spellings.tag_template(template), messages, **variables))

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> list[int]:
        return self.encode_tagged(self.render_tagged(messages, add_generation_prompt, **variables))

    def encode_tagged(self, tagged: str) -> list[int]:
        """No token spans the start of a marker, so the text can be encoded, and remembered, in stretches."""
        tags = re.finditer(TAG, tagged)
        cuts = [tag.start() for tag in tags if self._spellings.at(tagged, tag.end()) in self._clean_cuts]
        ids: list[int] = []
        for start, stop in itertools.pairwise([0, *cuts, len(tagged)]):
            ids += self._stretch_ids(tagged[start:stop])
        return _starting_with(self._required_bos, ids)

    def check_length(self, text: str, max_ctx: int) -> None:
        if about := self.excess_length(text, max_ctx):
            raise KVFlashError(f"the text has about {about:,} tokens, and max-ctx is {max_ctx:,}; shorten it")

    def excess_length(self, text: str, max_ctx: int) -> int | None:
        """About how many tokens a text has, if it surely cannot fit. Little more of it is encoded than does fit."""
        if len(text) <= max_ctx:
            return None
        text, least = text.strip(), 0  # a template may trim it
        for start in range(0, len(text), SLICE):
            least += self._slice_length(text[start : start + SLICE]) - TOKENS_PER_CUT
            if least > max_ctx:
                return least * len(text) // min(start + SLICE, len(text))
        return None

    def to_json(self) -> str:
        """As in a tokenizer.json."""
        return self._parsing.to_str()

    def most_bytes(self, max_ctx: int) -> int:
        """No larger file can fit: in UTF-32, a line ending of two characters takes 8 bytes."""
        return 8 * self._longest_token * max_ctx

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """With `special`, special tokens are spelled out rather than dropped."""
        return self._parsing.decode(token_ids(ids, 2**31), skip_special_tokens=not special)

    def tag(self, trusted: str) -> str:
        """A text of our own as a tagged text, in which every marker that it spells is a real one."""
        return self._spellings.tag(trusted)

    def decode_tagged(self, ids: Sequence[int]) -> str:
        return "".join(self.stream_tagged(ids))

    def stream_tagged(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """As `stream` with `special`, and with a tag before each marker token."""
        latest: list[int] = []

        def noting() -> Iterator[int]:
            for id_ in ids:
                latest[:] = [id_]
                yield id_

        for piece in self.stream(noting(), after, special=True):
            spelling = self.markers.get(latest[0])
            yield tagged_at(piece, [piece.rindex(spelling)]) if spelling and spelling in piece else piece

    def is_spelled(self, id_: int) -> bool:
        """False for the ids with which a model pads its vocabulary."""
        return self._parsing.id_to_token(id_) is not None

    def special_among(self, ids: Iterable[int]) -> list[int]:
        return sorted(self._special.keys() & set(ids))

    def stream(self, ids: Iterable[int], after: Sequence[int] = (), special: bool = False) -> Iterator[str]:
        """Text as the ids arrive, as it reads after the ids `after`. A character of several tokens comes out whole.

        The library's DecodeStream decodes a run of special tokens again at each one, and cannot be flushed.
        """

        def shown(id_: int) -> bool:
            return (special or id_ not in self._special) and self.is_spelled(id_)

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
    def _bos(self) -> list[int]:
        """What a whole prompt starts with."""
        probe = self._parsing.encode("a")
        added = [id_ for id_, mask in zip(probe.ids[:1], probe.special_tokens_mask, strict=False) if mask]
        return self._required_bos or added

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.markers.values())

    @cached_property
    def _clean_cuts(self) -> set[str]:
        """The markers that are read alike whatever precedes them."""
        tokens = (self._added[id_] for id_ in self.markers)
        return {token.content for token in tokens if not (token.lstrip or token.single_word or token.normalized)}

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A tokenizer that looks for no marker. It is given them all the same, so that later tokens keep their ids."""
        literal = tokenizers.Tokenizer(self._parsing.model)  # shared, as a copy of a large one takes seconds
        literal.normalizer, literal.pre_tokenizer = self._parsing.normalizer, self._parsing.pre_tokenizer
        as_special = {id_: AddedToken(text, special=True, normalized=False) for id_, text in self.markers.items()}
        literal.add_tokens([token for _, token in sorted((self._added | as_special).items())])
        literal.encode_special_tokens = True
        return literal

    def _slice_length(self, text: str) -> int:
        """In tokens. It is remembered, as a conversation's start is counted again with every turn."""
        if (length := self._slice_lengths.get(text)) is None:
            if len(self._slice_lengths) * SLICE > REMEMBERED_CHARACTERS:
                self._slice_lengths = {}
            (encoding,) = self._parsing.encode_batch_fast([_checked(text)], False, False)
            length = self._slice_lengths[text] = len(encoding)
        return length

    def _stretch_ids(self, tagged: str) -> Sequence[int]:
        if (ids := self._turns.get(tagged)) is None:
            if self._remembered > REMEMBERED_CHARACTERS:
                self._turns, self._remembered = {}, 0
            ids = self._turns[tagged] = array("I", self._encode_tagged(tagged).ids)
            self._remembered += len(tagged) + 256  # an entry takes room of its own
        return ids

    def _encode_tagged(self, tagged: str) -> Encoded:
        """The library finds every marker that is spelled. Where one has no tag, that part is encoded again as text."""
        text, real = untagged(tagged), set(tag_offsets(tagged))
        encoding = self._parsing.encode(text, add_special_tokens=False)
        result, part, done = Encoded([], []), Encoded([], []), 0

        def end_part(stop: int) -> None:
            forged = not self.markers.keys().isdisjoint(part.ids)
            result.extend(self._encode_plain(text[done:stop], done) if forged else part)

        for id_, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_ in self.markers and text.find(self.markers[id_], start, stop) in real:
                end_part(start)
                result.extend(Encoded([id_], [(start, stop)]))
                part, done = Encoded([], []), stop
            else:
                part.ids.append(id_)
                part.spans.append((start, stop))
        end_part(len(text))
        return result

    def _encode_plain(self, text: str, offset: int = 0) -> Encoded:
        """A vocabulary's merges may build a marker out of its letters, so that is cut in two. <unk> has no letters."""
        encoding, result = self._literal.encode(text, add_special_tokens=False), Encoded([], [])
        unknown = getattr(self._parsing.model, "unk_token", None)
        for id_, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if self.markers.get(id_, unknown) != unknown and stop - start > 1:
                result.extend(self._encode_plain(text[start], offset + start))
                result.extend(self._encode_plain(text[start + 1 : stop], offset + start + 1))
            else:
                result.ids.append(id_)
                result.spans.append((offset + start, offset + stop))
        return result


def strings_in(value: Any) -> Iterator[Any]:
    """Every string of nested lists and mappings, their keys included."""
    waiting, seen = [value], set()
    while waiting:
        if isinstance(item := waiting.pop(), str | bytes):
            yield item
        elif isinstance(item, Mapping | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            waiting += [*item, *item.values()] if isinstance(item, Mapping) else item


def _starting_with(prefix: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def _checked(text: str) -> str:
    try:
        str.encode(text)
    except (TypeError, UnicodeEncodeError) as error:
        raise KVFlashError(f"a text must be a string of valid Unicode ({error})") from error
    return text
