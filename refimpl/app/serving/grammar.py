"""The grammar of a constrained answer: any reasoning, and then JSON or tool calls. It is in llguidance's Lark."""

import json
from collections.abc import Sequence
from dataclasses import replace

from refimpl.app.serving.calls.forms import GEMMA, GEMMA_QUOTE, JSON, THOUGHTS, Tags, form_of
from refimpl.app.serving.calls.tools import ANNOTATIONS, Tool
from refimpl.app.serving.reply import opened_thought, prompt_ending
from refimpl.app.serving.request import Chat, Schema
from refimpl.app.serving.schemas import check_schema, check_total, definitions, json_rule
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.support.errors import KVFlashError

TERMINALS = [r"TEXT: /(.|\n)*/", r"GAP: /[ \n]{1,4}/"]
PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", *ANNOTATIONS}


def is_constrained(chat: Chat) -> bool:
    return bool(chat.format or chat.must_call or any(tool.strict for tool in chat.tools))


class Grammar:
    """`lark` is the grammar's text. `tools` are the chat's, and say which of them it holds to their schemas."""

    def __init__(self, chat: Chat, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        if chat.begun:
            raise KVFlashError("an answer that the client has begun cannot be held to a format or to a tool")
        offered = [tool for tool in chat.tools if not isinstance(chat.must_call, str) or tool.name == chat.must_call]
        if chat.must_call and not offered:
            raise KVFlashError("tool_choice: it asks for a tool that is not among the tools")
        self._tokenizer, self._rules = tokenizer, list(TERMINALS)
        self._form = form_of(f"{tokenizer.chat_template}{tokenizer.tool_template}")
        wanted = [Schema(tool.parameters, tool.place) for tool in offered if tool.strict or chat.must_call]
        check_total([*wanted, *filter(None, [chat.format])])
        self.tools = [replace(tool, held=_can_hold(tool, bool(chat.must_call))) for tool in offered]
        start = f"start: {self._reasoning(prompt)} {self._answer(chat)}"
        self.lark = "\n".join([start, *self._rules])

    def _reasoning(self, prompt: Sequence[int]) -> str:
        if thought := opened_thought(self._tokenizer, prompt):
            return self._text_until(thought.closing)
        ending, tag = prompt_ending(self._tokenizer, prompt), self._tokenizer.tag
        for opening, closing, _ in THOUGHTS:
            if tag(opening) != opening and not ending.endswith(tag(closing)):
                return f"({self._fence(opening)} {self._text_until(closing)})?"
        return ""

    def _answer(self, chat: Chat) -> str:
        if chat.format:
            check_schema(*chat.format)
        as_json = chat.format and self._rule(json_rule(chat.format.schema))
        if not self.tools:
            return f"GAP? {as_json}"
        call = self._rule(" | ".join(self._call(tool, bool(chat.must_call)) for tool in self.tools))
        if not (chat.must_call or chat.format):
            return f"({self._text_until(self._form.opening)} {call})* TEXT"
        calls = f"(GAP? {self._fence(self._form.opening)} {call}){'' if chat.one_call else '+'}"
        return calls if chat.must_call else f"({calls} | GAP? {as_json})"

    def _call(self, tool: Tool, is_forced: bool) -> str:
        """All that follows the opening fence."""
        form, name = self._form, json.dumps(tool.name)
        envelope = json.dumps(f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": ')
        head = envelope if form is JSON else f"{self._fence(form.head)} {name} {self._fence(form.name_end)}"
        if not (tool.held or is_forced):
            return self._rule(f"GAP? {head} {self._free_arguments()} {self._text_until(form.closing)}")
        if tool.held and form.tags and _fits_elements(tool):
            body = f"{head} {self._elements(tool, form.tags)}"
        else:  # the parser reads every form, and JSON can say what elements cannot
            arguments = self._rule(json_rule(_object_schema(tool) if tool.held else {"type": "object"}))
            body = f"{head} {arguments}" if form is GEMMA else f'{envelope} {arguments} "}}"'
        return self._rule(f"GAP? {body} GAP? {self._fence(form.closing)}")

    def _free_arguments(self) -> str:
        """Text, among those tags of the form that are tokens."""
        tags = [GEMMA_QUOTE] if self._form is GEMMA else self._form.tags or []
        tokens = [self._fence(tag) for tag in tags if self._tokenizer.tag(tag) != tag]
        return f"(TEXT ({' | '.join(tokens)}))*" if tokens else ""

    def _elements(self, tool: Tool, tags: Tags) -> str:
        schema, padding = tool.parameters, tags.padding
        parts, closing = [self._fence(padding)], tags.value_end + padding
        for key, value in schema.get("properties", {}).items():
            choices = tool.bare_choices(key)
            if choices is None:
                rest = f"{self._rule(json_rule(definitions(schema) | value))} {self._fence(padding + closing)}"
            elif None in choices:
                rest = self._text_until(padding + closing)
            else:
                spellings = " | ".join(json.dumps(f"{choice}{padding}") for choice in choices)
                rest = f"({spellings}) {self._fence(closing)}"
            opening = f"{self._fence(tags.key)} {json.dumps(key)} {self._fence(tags.key_end + tags.value + padding)}"
            parts.append(f"({opening} {rest}){'' if key in schema.get('required', ()) else '?'}")
        return " ".join([*parts, self._fence(tags.end)])

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{options}: {body}")
        return name

    def _fence(self, markup: str) -> str:
        """Markup of our own: its markers as their tokens, and the rest as characters."""
        ids, spans = self._tokenizer.encode_with_spans(self._tokenizer.tag(markup))
        parts, done = [], 0
        for id_, (start, stop) in zip(ids, spans, strict=True):
            if id_ in self._tokenizer.markers and stop > start:
                parts += [*map(json.dumps, filter(None, [markup[done:start]])), f"<[{id_}]>"]
                done = stop
        return " ".join([*parts, *map(json.dumps, filter(None, [markup[done:]]))])

    def _text_until(self, markup: str) -> str:
        """Any text, and then this markup. No text holds a marker's token, but it must stop at a mere spelling."""
        if self._tokenizer.tag(markup) == markup:
            return self._rule(f"TEXT {json.dumps(markup)}", "[lazy]")
        return rf"/(.|\n)*\n/ {self._fence(markup[1:])}" if markup[0] == "\n" else f"TEXT {self._fence(markup)}"


def _object_schema(tool: Tool) -> dict[str, object]:
    return tool.parameters | {"type": "object"}


def _can_hold(tool: Tool, is_forced: bool) -> bool:
    """A strict tool must be held to its schema. A forced call of another is, where that can be done."""
    if not (tool.strict or is_forced):
        return False
    try:
        check_schema(_object_schema(tool), tool.place)
    except KVFlashError:
        if tool.strict:
            raise
        return False
    return True


def _fits_elements(tool: Tool) -> bool:
    """Is its schema just a list of arguments, each with a schema that can stand alone?"""
    schema = tool.parameters
    properties, text = schema.get("properties", {}), json.dumps(schema)
    return (
        {"properties"} <= schema.keys() <= PLAIN_OBJECT
        and schema.get("additionalProperties", False) is False
        and set(schema.get("required", ())) <= properties.keys()
        and all(
            isinstance(value, dict) and key.isprintable() and key and ">" not in key
            for key, value in properties.items()
        )
        and text.count('"$ref": "#') == text.count('"$ref": "#/$defs/') + text.count('"$ref": "#/definitions/')
        and len(properties) * len(json.dumps(definitions(schema))) < 200_000  # each argument gets a copy of them
    )
