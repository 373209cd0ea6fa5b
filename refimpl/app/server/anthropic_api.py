"""Anthropic's messages: their fields, and their replies."""

import json
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import Field

from refimpl.app.server.fields import Count, Items, Sampling, Stops, Strict, TemplateSwitches, TextPart, text_of
from refimpl.app.serving.reply import Reasoning
from refimpl.app.serving.service import Report, Request, Service
from refimpl.support.errors import KVFlashError

Events = AsyncIterator[Report | str]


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


class ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[TextPart] = ""
    is_error: bool = False
    cache_control: Any = None


class Message(Strict):
    role: Literal["user", "assistant"]
    content: str | Items[Annotated[TextPart | Thought | ToolUse | ToolResult, Field(discriminator="type")]]

    def for_template(self) -> list[dict[str, Any]]:
        """Templates take OpenAI's shape, in which each tool result is a message of its own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        misplaced = ToolResult if self.role == "assistant" else Thought | ToolUse
        if any(isinstance(block, misplaced) for block in self.content):
            raise KVFlashError("thinking and tool_use belong to the assistant, and tool_result to the user")
        results = [
            {
                "role": "tool",
                "tool_call_id": block.tool_use_id,
                "content": "Error: " * block.is_error + text_of(block.content),
            }
            for block in self.content
            if isinstance(block, ToolResult)
        ]
        own: dict[str, Any] = {
            "role": self.role,
            "content": text_of(b for b in self.content if isinstance(b, TextPart)),
        }
        if thoughts := [block.thinking for block in self.content if isinstance(block, Thought)]:
            own["reasoning_content"] = "\n".join(thoughts)
        if uses := [block for block in self.content if isinstance(block, ToolUse)]:
            own["tool_calls"] = [
                {"id": use.id, "type": "function", "function": {"name": use.name, "arguments": use.input}}
                for use in uses
            ]
        return results if results and not own["content"] else [*results, own]


class Tool(Strict):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    cache_control: Any = None

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function}


class ToolChoice(Strict):
    type: Literal["auto", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class Messages(Sampling):
    """A request to /v1/messages, and its reply."""

    messages: Annotated[Items[Message], Field(min_length=1)]
    system: str | Items[TextPart] = ""
    stop_sequences: Stops = []
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    cache_control: Any = None

    def request(self, service: Service, default_max_tokens: int) -> Request:
        messages = [{"role": "system", "content": text_of(self.system)}] if self.system else []
        messages += [each for message in self.messages for each in message.for_template()]
        tools = [tool.for_template() for tool in self.tools if self.tool_choice.type == "auto"]
        variables: dict[str, Any] = {"tools": tools} if tools else {}
        begun = ""
        if messages[-1]["role"] == "assistant":  # the reply goes on from it
            if len(self.messages) == 1 or messages[-1].keys() != {"role", "content"}:
                raise KVFlashError("a last message from the assistant must follow the user's, and hold only text")
            begun, variables["enable_thinking"] = messages.pop()["content"], False
        elif self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        variables |= self.chat_template_kwargs.model_dump(exclude_none=True)
        prompt = service.chat_prompt(messages, begun, **variables)
        one_call = self.tool_choice.disable_parallel_tool_use
        budget = self.thinking.budget_tokens if self.thinking else None
        return Request(prompt, self.sampling(service, default_max_tokens), self.stop_sequences, tools, one_call, budget)

    async def whole(self, events: Events, name: str) -> dict[str, Any]:
        *pieces, report = [event async for event in events]
        assert isinstance(report, Report)
        texts = (kind("".join(piece for piece in pieces if type(piece) is kind)) for kind in (Reasoning, str))
        return self._message(name, report) | {
            "content": [*map(_block, filter(None, texts)), *_uses(report)],
            **_ending(report),
        }

    async def streamed(self, events: Events, name: str) -> AsyncIterator[str]:
        report, index, kind = None, -1, None  # of the open block
        async for event in events:
            if isinstance(event, Report):
                if report is None:
                    yield self._event("message_start", message=self._message(name, event))
                report = event
            elif not event:
                yield self._event("ping")
            else:
                if type(event) is not kind:
                    yield self._event("content_block_stop", index=index) if kind else ""
                    index, kind = index + 1, type(event)
                    yield self._event("content_block_start", index=index, content_block=_block(type(event)()))
                field = "thinking" if kind is Reasoning else "text"
                yield self._event("content_block_delta", index=index, delta={"type": f"{field}_delta", field: event})
        assert report
        yield self._event("content_block_stop", index=index) if kind else ""
        for later, use in enumerate(_uses(report), start=index + 1):
            delta = {"type": "input_json_delta", "partial_json": json.dumps(use["input"])}
            yield self._event("content_block_start", index=later, content_block=use | {"input": {}})
            yield self._event("content_block_delta", index=later, delta=delta)
            yield self._event("content_block_stop", index=later)
        yield self._event("message_delta", delta=_ending(report), usage=_usage(report))
        yield self._event("message_stop")

    def as_event(self, body: dict[str, Any]) -> str:
        return f"event: {body['type']}\ndata: {json.dumps(body)}\n\n"

    def _event(self, kind: str, **fields: Any) -> str:
        return self.as_event({"type": kind, **fields})

    def _message(self, name: str, report: Report) -> dict[str, Any]:
        frame = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.model or name,
        }
        return frame | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(report)}


def _block(text: str) -> dict[str, Any]:
    if isinstance(text, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _uses(report: Report) -> list[dict[str, Any]]:
    return [
        {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": given}
        for name, given in report.calls
    ]


def _ending(report: Report) -> dict[str, Any]:
    reason = "tool_use" if report.calls else "stop_sequence" if report.stopped_at else "end_turn"
    cut_off = {"max_tokens": "max_tokens", "max_ctx": "model_context_window_exceeded"}
    return {"stop_reason": cut_off.get(str(report.ending), reason), "stop_sequence": report.stopped_at}


def _usage(report: Report) -> dict[str, Any]:
    """In this API, `input_tokens` leaves out those that were cached."""
    counts = {"input_tokens": report.prompt_tokens - report.cached_tokens, "output_tokens": report.completion_tokens}
    return counts | {"cache_read_input_tokens": report.cached_tokens, **report.figures()}
