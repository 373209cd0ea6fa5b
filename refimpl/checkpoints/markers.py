"""Marker tokens, such as <|im_end|> and <think>, and how a text tells a real one from its mere spelling.

In a *tagged* text, TAG stands before each real marker. Anything else is plain text, whatever it spells. A chat
template's own markers are tagged before it is rendered, so nothing that goes into it can add one.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise

from tokenizers import AddedToken

# Lone surrogates. They are not valid Unicode, so no user's text can hold one.
TAG = "\ud800"
ROLE_TAG = "\ud801"  # before a marker that a template puts together, as in '<|' + message.role + '|>'
ROLE_OPENING = re.compile(r"""[<\[][^\s'"{<\[]*(?=(['"]\s*[+~]|\{\{-?)[\s\w.(\['"]*role)""")
ROLES = re.compile("system|developer|user|assistant|model|tool|ipython|observation", re.IGNORECASE)

BRACKETED = re.compile(r"[<\[\u2329\u3008].+[>\]\u232a\u3009]")
HTML = re.compile(  # Gemma's vocabulary has these as added tokens, and they are ordinary text
    "</?(table|caption|thead|tbody|tfoot|tr|th|td|h[1-6]|blockquote|strong|em|b|i|u|s|sub|sup|code|a|html|body|img"
    "|span|bbox|ul|li|div|iframe|footer)>"
)


def marker_tokens(added: Mapping[int, AddedToken]) -> dict[int, str]:
    """The spellings of the markers among a vocabulary's added tokens, by id.

    The flag `special` alone will not do: Qwen's <think> and <tool_call> lack it, so that they survive decoding.
    """
    return {
        id_: token.content
        for id_, token in added.items()
        if token.special or (BRACKETED.fullmatch(token.content) and not HTML.fullmatch(token.content))
    }


def untagged(text: str) -> str:
    return text.replace(TAG, "")


def tagged_at(text: str, offsets: Iterable[int]) -> str:
    return TAG.join(text[start:stop] for start, stop in pairwise([0, *sorted(offsets), len(text)]))


def tag_offsets(tagged: str) -> list[int]:
    """Where the markers start in `untagged(tagged)`."""
    return [match.start() - before for before, match in enumerate(re.finditer(TAG, tagged))]


class Spellings:
    """Finds the spellings of a vocabulary's markers, and tags them in texts that are trusted."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._any = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
        self._templates: dict[str, str] = {}

    def at(self, text: str, offset: int) -> str | None:
        return match[0] if (match := self._any.match(text, offset)) else None

    def tag(self, trusted: str) -> str:
        return self._any.sub(lambda match: TAG + match[0], trusted)

    def tag_template(self, source: str) -> str:
        if source not in self._templates:
            self._templates[source] = ROLE_OPENING.sub(lambda match: ROLE_TAG + match[0], self.tag(source))
        return self._templates[source]

    def settle_roles(self, rendered: str) -> str:
        """A marker that was put together counts only if it names a role."""
        return re.sub(ROLE_TAG, lambda match: TAG * bool(ROLES.search(self.at(rendered, match.end()) or "")), rendered)
