"""Anthropic's messages: their fields, and their replies."""

import json
import re
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import Field

from refimpl.app.server.fields import (
    Body,
    Count,
    Defaults,
    Effort,
    Items,
    Stops,
    Strict,
    TemplateSwitches,
    TextPart,
    past_call,
    text_of,
    typed_event,
)
from refimpl.app.server.parts import Answer, Part, Quiet, Steps
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.events import Report
from refimpl.app.serving.request import Chat, Request, Schema
from refimpl.support.errors import KVFlashError

BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")  # Claude Code's. It changes, and would spoil the cache
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Thought(Strict):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    cache_control: Any = None
    caller: Any = None


class ToolReference(Strict):
    """A search has found a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: str
    cache_control: Any = None


class ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextPart | ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False
    cache_control: Any = None

    def for_template(self, descriptions: dict[str, str]) -> dict[str, Any]:
        """A tool that a search finds is described here, once. With the others, it would spoil the cache."""
        text = self.content
        if not isinstance(text, str):
            text = "\n".join(
                each.text if isinstance(each, TextPart) else descriptions.pop(each.tool_name, each.tool_name)
                for each in text
            )
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": "Error: " * self.is_error + text}


class Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[TextPart | Thought | ToolUse | ToolResult, Field(discriminator="type")]]

    def for_template(self, descriptions: dict[str, str]) -> list[dict[str, Any]]:
        """Templates take OpenAI's shape, in which each tool result is a message of its own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        allowed = {"user": (ToolResult,), "assistant": (Thought, ToolUse), "system": ()}[self.role]
        if not all(isinstance(block, (TextPart, *allowed)) for block in self.content):
            raise KVFlashError("thinking and tool_use belong to the assistant, and tool_result to the user")
        results = [block.for_template(descriptions) for block in self.content if isinstance(block, ToolResult)]
        text = text_of(block for block in self.content if isinstance(block, TextPart))
        own: dict[str, Any] = {"role": self.role, "content": text}
        if thoughts := [block.thinking for block in self.content if isinstance(block, Thought)]:
            own["reasoning_content"] = "\n".join(thoughts)
        if uses := [block for block in self.content if isinstance(block, ToolUse)]:
            own["tool_calls"] = [past_call(use.id, use.name, use.input) for use in uses]
        return results if results and not text else [*results, own]


class CustomTool(Strict):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: bool = False
    # These change no answer.
    cache_control: Any = None
    eager_input_streaming: Any = None

    def tool(self, index: int) -> Tool:
        place = f"tools.{index}.input_schema"
        return Tool(self.name, self.description, self.input_schema, self.strict, place, not self.defer_loading)


class ToolChoice(Strict):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Any = None  # reasoning is always returned


class Format(Strict):
    type: Literal["json_schema"]
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(Strict):
    effort: Effort | None = None
    format: Format | None = None


class Edit(Strict):
    """The one edit of the context that asks for nothing."""

    type: Annotated[str, Field(pattern=r"^clear_thinking_[0-9]{8}$")]
    keep: Literal["all"]


class ContextManagement(Strict):
    edits: Items[Edit] = []


class Messages(Body):
    """A request to /v1/messages, and its reply."""

    messages: Annotated[Items[Message], Field(min_length=1)]
    system: str | Items[TextPart] = ""
    stop_sequences: Stops = []
    tools: Items[CustomTool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    # These change no answer.
    cache_control: Any = None
    inference_geo: Any = None

    def chat(self) -> Chat:
        tools, choice = [tool.tool(index) for index, tool in enumerate(self.tools)], self.tool_choice
        if (choice.type == "tool") != bool(choice.name):
            raise KVFlashError('tool_choice: a name goes with the type "tool", and with no other')
        deferred = {tool.name: json.dumps(tool.for_template(), ensure_ascii=False) for tool in tools if not tool.listed}
        system = BILLING_LINE.sub("", text_of(self.system))
        messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.for_template(deferred)]
        begun, thinking = "", self.thinking.type != "disabled" if self.thinking else None
        if messages[-1]["role"] == "assistant":  # the reply goes on from it
            if len(self.messages) == 1 or messages[-1].keys() != {"role", "content"}:
                raise KVFlashError("a last message from the assistant must follow the user's, and hold only text")
            begun, thinking = messages.pop()["content"], False
        wanted = self.output_config.format
        return Chat(
            messages,
            self.chat_template_kwargs.variables(thinking),
            tools=[] if choice.type == "none" else tools,
            must_call=choice.name or choice.type == "any",
            one_call=choice.disable_parallel_tool_use,
            format=Schema(wanted.schema_, "output_config.format.schema") if wanted else None,
            begun=begun,
            budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def requests(self, defaults: Defaults) -> list[Request]:
        return [self.request(self.chat(), defaults, stops=self.stop_sequences)]

    def whole(self, answers: list[Answer], name: str) -> dict[str, Any]:
        ((parts, report),) = answers
        return self._message(name, report) | {"content": list(map(_block, parts)), **_ending(report)}

    async def streamed(self, steps: Steps, name: str) -> AsyncIterator[str]:
        async for step in steps:
            if isinstance(step, Quiet):
                yield typed_event("ping")
            elif isinstance(step, Report) and step.ending:
                yield typed_event("message_delta", delta=_ending(step), usage=_usage(step))
                yield typed_event("message_stop")
            elif isinstance(step, Report):
                yield typed_event("message_start", message=self._message(name, step))
            elif step.what == "open":
                yield typed_event("content_block_start", index=step.part.index, content_block=_block(step.part))
            elif step.what == "grow":
                kind, field = DELTAS[step.part.kind]
                yield typed_event("content_block_delta", index=step.part.index, delta={"type": kind, field: step.piece})
            else:
                yield typed_event("content_block_stop", index=step.part.index)

    def failure(self, error: dict[str, Any]) -> str:
        return typed_event("error", error=error["error"])

    def _message(self, name: str, report: Report) -> dict[str, Any]:
        frame = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        unfinished: dict[str, Any] = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(report),
        }
        return frame | {"model": self.model or name} | unfinished


def _block(part: Part) -> dict[str, Any]:
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": json.loads(part.text or "{}")}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _ending(report: Report) -> dict[str, Any]:
    reason = "tool_use" if report.calls else "stop_sequence" if report.stopped_at else "end_turn"
    cut_off = {"max_tokens": "max_tokens", "max_ctx": "model_context_window_exceeded"}
    return {"stop_reason": cut_off.get(str(report.ending), reason), "stop_sequence": report.stopped_at}


def _usage(report: Report) -> dict[str, Any]:
    """In this API, `input_tokens` leaves out those that were cached."""
    counts = {"input_tokens": report.prompt_tokens - report.cached_tokens, "output_tokens": report.completion_tokens}
    return counts | {"cache_read_input_tokens": report.cached_tokens, **report.figures()}
