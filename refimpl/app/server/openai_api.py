"""OpenAI's chat completions and completions: their fields, and their replies."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, TypeAdapter

from refimpl.app.server.fields import Count, Items, Sampling, Stop, Stops, Strict, TemplateSwitches, TextPart, text_of
from refimpl.app.server.limits import check_shape, read_json
from refimpl.app.serving.reply import Reasoning
from refimpl.app.serving.service import Logprob, Report, Request, Service
from refimpl.checkpoints.tokenizer import UNFINISHED
from refimpl.support.errors import KVFlashError

Events = AsyncIterator[Report | str]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Off = Annotated[Literal[False], BeforeValidator(TypeAdapter(StrictBool).validate_python)]  # or 0 would pass too


class Function(Strict):
    """A tool's description."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: Off = False  # nothing holds the model to the schema


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Called(Strict):
    name: str
    arguments: str


class Call(Strict):
    """A tool call of an earlier answer."""

    id: str = ""
    type: Literal["function"] = "function"
    index: int = 0
    function: Called

    def for_template(self) -> dict[str, Any]:
        arguments = read_json(self.function.arguments.encode() or b"{}", "the arguments field of a tool call")
        if not isinstance(arguments, dict):
            raise KVFlashError("the arguments of a tool call must be a JSON object, in a string")
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[Call] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []

    def for_template(self) -> dict[str, Any]:
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text_of(self.content)} | {k: v for k, v in optional.items() if v}


class TextFormat(Strict):
    type: Literal["text"]


class OpenAIRequest(Sampling):
    """The fields of both routes, and the frame of their replies. Some fields are taken only at their usual value."""

    stop: Stop | Stops = []
    n: Literal[1] = 1
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] = {}
    # These change no answer.
    stream_options: dict[str, Any] = {}
    user: Any = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def choice(self, text: str, reasoning: str, logprobs: list[Logprob], end: Report | None) -> dict[str, Any]:
        raise NotImplementedError

    def frame(self, name: str) -> dict[str, Any]:
        raise NotImplementedError

    async def whole(self, events: Events, name: str) -> dict[str, Any]:
        *pieces, report = [event async for event in events]
        assert isinstance(report, Report)
        text, reasoning = ("".join(p for p in pieces if type(p) is kind) for kind in (str, Reasoning))
        choice = self.choice(text, reasoning, report.logprobs, report)
        return self.frame(name) | {"choices": [choice], "usage": _usage(report)}

    async def streamed(self, events: Events, name: str) -> AsyncIterator[str]:
        frame, report, sent = self.frame(name), None, 0
        async for event in events:
            if event == "":
                yield ": working\n\n"
                continue
            end = event if isinstance(event, Report) and report else None
            report, piece = (event, "") if isinstance(event, Report) else (report, event)
            logprobs = report.logprobs[sent:] if report and (piece or end) else []
            sent += len(logprobs)
            text, reasoning = ("", piece) if isinstance(piece, Reasoning) else (piece, "")
            yield self.as_event(frame | {"choices": [self.choice(text, reasoning, logprobs, end)]})
        if report and self.stream_options.get("include_usage"):
            yield self.as_event(frame | {"choices": [], "usage": _usage(report)})
        yield "data: [DONE]\n\n"

    def as_event(self, body: dict[str, Any]) -> str:
        return f"data: {json.dumps(body)}\n\n"


class ChatCompletion(OpenAIRequest):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Items[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    response_format: TextFormat | None = None
    # These change no answer.
    store: bool = False
    prompt_cache_key: Any = None
    safety_identifier: Any = None

    def request(self, service: Service, default_max_tokens: int) -> Request:
        tools = [tool.model_dump(exclude={"function": {"strict"}}) for tool in self.tools if self.tool_choice == "auto"]
        variables: dict[str, Any] = {"tools": tools} if tools else {}
        if self.reasoning_effort:
            variables["enable_thinking"] = self.reasoning_effort != "none"
        variables |= self.chat_template_kwargs.model_dump(exclude_none=True)
        arguments = [call.function.arguments for message in self.messages for call in message.tool_calls]
        service.check_size(arguments)
        check_shape(",".join(arguments).encode(), "the JSON in the tool calls' arguments")
        prompt = service.chat_prompt([message.for_template() for message in self.messages], **variables)
        sampling = self.sampling(service, default_max_tokens)
        if self.max_completion_tokens is not None:
            sampling["max_tokens"] = self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return Request(prompt, sampling, self.stops, tools, not self.parallel_tool_calls, logprobs=logprobs)

    def frame(self, name: str) -> dict[str, Any]:
        return _frame("chatcmpl", "chat.completion.chunk" if self.stream else "chat.completion", self.model or name)

    def choice(self, text: str, reasoning: str, logprobs: list[Logprob], end: Report | None) -> dict[str, Any]:
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given)},
            }
            | ({"index": index} if self.stream else {})
            for index, (name, given) in enumerate(end.calls if end else [])
        ]
        parts = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
        message: dict[str, Any] = {key: value for key, value in parts.items() if value}
        if not (self.stream and (message or end)):  # a whole message, or the first piece of a stream
            message = {"role": "assistant", "content": None if calls else ""} | message
        entries = [
            _entry(*each[:2]) | {"top_logprobs": [_entry(*other) for other in each.likeliest]} for each in logprobs
        ]
        given = {"content": entries} if self.logprobs or self.top_logprobs else None
        return {
            "index": 0,
            "delta" if self.stream else "message": message,
            "logprobs": given,
            "finish_reason": _reason(end),
        }


class Completion(OpenAIRequest):
    prompt: str | Items[Count] | Annotated[Items[str | Items[Count]], Field(min_length=1, max_length=1)]
    logprobs: Likeliest | None = None
    echo: Off = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def request(self, service: Service, default_max_tokens: int) -> Request:
        prompt: Any = self.prompt
        alone = prompt[0] if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else prompt
        raw = service.raw_prompt(alone)
        return Request(raw, self.sampling(service, default_max_tokens), self.stops, logprobs=self.logprobs)

    def frame(self, name: str) -> dict[str, Any]:
        return _frame("cmpl", "text_completion", self.model or name)

    def choice(self, text: str, reasoning: str, logprobs: list[Logprob], end: Report | None) -> dict[str, Any]:
        given = {
            "tokens": [each.token for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [dict(each.likeliest[::-1]) for each in logprobs],  # of two alike, the likelier is kept
        }
        return {
            "index": 0,
            "text": text,
            "logprobs": None if self.logprobs is None else given,
            "finish_reason": _reason(end),
        }


def _frame(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _entry(token: str, logprob: float) -> dict[str, Any]:
    return {"token": token, "logprob": logprob, "bytes": None if UNFINISHED in token else list(token.encode())}


def _reason(end: Report | None) -> str | None:
    if end is None:
        return None
    return "length" if end.ending != "stop" else "tool_calls" if end.calls else "stop"


def _usage(report: Report) -> dict[str, Any]:
    return {
        "prompt_tokens": report.prompt_tokens,
        "completion_tokens": report.completion_tokens,
        "total_tokens": report.prompt_tokens + report.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": report.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": report.reasoning_tokens},
        **report.figures(),
    }
