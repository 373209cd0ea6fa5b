"""OpenAI's chat completions and completions: their fields, and their replies."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from refimpl.app.server.fields import (
    Body,
    Count,
    Defaults,
    Effort,
    Items,
    Likeliest,
    Nothing,
    Stop,
    Stops,
    Strict,
    TemplateSwitches,
    TextPart,
    past_call,
    read_arguments,
    text_of,
)
from refimpl.app.server.parts import Answer, Part, Quiet, Step, Steps, logprobs_of
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.events import Logprob, Report
from refimpl.app.serving.request import Chat, Request, Schema

MOST_PROMPTS = 1024
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Function(Strict):
    """A tool's description."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False

    def tool(self, place: str) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, f"{place}.parameters")


class FunctionTool(Strict):
    type: Literal["function"]
    function: Function


class Name(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: Name


class Called(Name):
    arguments: str
    parsed_arguments: Any = None  # a client's own reading of them


class Call(Strict):
    """A tool call of an earlier answer."""

    id: str = ""
    type: Literal["function"] = "function"
    index: int = 0
    function: Called


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[Call] = []
    tool_call_id: str | None = None
    annotations: Nothing = []
    parsed: Any = None

    def for_template(self, arguments: list[dict[str, Any]]) -> dict[str, Any]:
        calls = zip(self.tool_calls, arguments, strict=True)
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [past_call(call.id, call.function.name, given) for call, given in calls],
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text_of(self.content)} | {k: v for k, v in optional.items() if v}


class JsonSchema(Strict):
    """An answer is always held to it, strict or not."""

    schema_: Annotated[dict[str, Any], Field(alias="schema")] = {"type": "object"}
    name: str = ""
    description: str = ""
    strict: bool = False


class PlainFormat(Strict):
    type: Literal["text", "json_object"]

    def wanted(self, place: str) -> Schema | None:
        return Schema({"type": "object"}, place) if self.type == "json_object" else None


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: JsonSchema

    def wanted(self, place: str) -> Schema:
        return Schema(self.json_schema.schema_, f"{place}.json_schema.schema")


class OpenAIBody(Body):
    """The fields of both routes, and the frame of their replies. Some fields are taken only at their usual value."""

    stop: Stop | Stops = []
    n: Literal[1] = 1
    logit_bias: Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)] = {}
    # These change no answer.
    stream_options: dict[str, Any] = {}
    user: Any = None

    def request(self, source: Any, defaults: Defaults, max_tokens: int | None = None, **others: Any) -> Request:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        bias = {int(token): value for token, value in self.logit_bias.items()}
        return super().request(source, defaults, max_tokens, stops=stops, logit_bias=bias, **others)

    def frame(self, name: str) -> dict[str, Any]:
        raise NotImplementedError

    def whole_choice(self, answer: Answer) -> dict[str, Any]:
        raise NotImplementedError

    def next_choice(self, step: Step | Report, calls: int) -> dict[str, Any] | None:
        """What a stream sends for this step, if anything. `calls` have closed before it."""
        raise NotImplementedError

    def whole(self, answers: list[Answer], name: str) -> dict[str, Any]:
        choices = [
            {"index": index, **self.whole_choice(answer), "finish_reason": _reason(answer.report)}
            for index, answer in enumerate(answers)
        ]
        return self.frame(name) | {"choices": choices, "usage": _usage([answer.report for answer in answers])}

    async def streamed(self, steps: Steps, name: str) -> AsyncIterator[str]:
        frame, reports, calls = self.frame(name), list[Report](), 0
        async for step in steps:
            if isinstance(step, Quiet):
                yield ": working\n\n"
                continue
            end = step if isinstance(step, Report) and step.ending else None
            if (choice := self.next_choice(step, calls)) is not None:
                choice = {"index": len(reports), **choice, "finish_reason": end and _reason(end)}
                yield _event(frame | {"choices": [choice]})
            reports += [end] if end else []
            calls += isinstance(step, Step) and (step.what, step.part.kind) == ("close", "call")
        if self.stream_options.get("include_usage"):
            yield _event(frame | {"choices": [], "usage": _usage(reports)})
        yield "data: [DONE]\n\n"

    def failure(self, error: dict[str, Any]) -> str:
        return _event(error)


class ChatCompletion(OpenAIBody):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Items[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    modalities: Items[Literal["text"]] = []
    # These change no answer.
    store: bool = False
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None

    def requests(self, defaults: Defaults) -> list[Request]:
        arguments = read_arguments([call.function.arguments for each in self.messages for call in each.tool_calls])
        tools = [tool.function.tool(f"tools.{index}.function") for index, tool in enumerate(self.tools)]
        choice = self.tool_choice
        chat = Chat(
            [message.for_template([next(arguments) for _ in message.tool_calls]) for message in self.messages],
            self.chat_template_kwargs.variables(self.reasoning_effort != "none" if self.reasoning_effort else None),
            tools=[] if choice == "none" else tools,
            must_call=choice.function.name if isinstance(choice, NamedTool) else choice == "required",
            one_call=isinstance(choice, NamedTool) or not self.parallel_tool_calls,
            format=self.response_format.wanted("response_format"),
        )
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return [self.request(chat, defaults, self.max_completion_tokens, logprobs=logprobs)]

    def frame(self, name: str) -> dict[str, Any]:
        return _frame("chatcmpl", "chat.completion.chunk" if self.stream else "chat.completion", self.model or name)

    def whole_choice(self, answer: Answer) -> dict[str, Any]:
        calls = [_call(part) for part in answer.parts if part.kind == "call"]
        message = {"role": "assistant", "content": answer.text("text") or (None if calls else "")}
        optional = {"reasoning_content": answer.text("reasoning"), "tool_calls": calls}
        logprobs = self._logprobs([each for part in answer.parts for each in part.logprobs])
        return {"message": message | {key: value for key, value in optional.items() if value}, "logprobs": logprobs}

    def next_choice(self, step: Step | Report, calls: int) -> dict[str, Any] | None:
        delta: dict[str, Any]
        if isinstance(step, Report):
            return {
                "delta": {} if step.ending else {"role": "assistant", "content": ""},
                "logprobs": self._logprobs([]),
            }
        if (step.what, step.part.kind) == ("open", "call"):
            delta = {"tool_calls": [{"index": calls} | _call(step.part)]}
        elif step.what != "grow":
            return None
        elif step.part.kind == "call":
            delta = {"tool_calls": [{"index": calls, "function": {"arguments": step.piece}}]}
        else:
            delta = {"content" if step.part.kind == "text" else "reasoning_content": step.piece}
        return {"delta": delta, "logprobs": self._logprobs(logprobs_of(step.piece))}

    def _logprobs(self, logprobs: Sequence[Logprob]) -> dict[str, Any] | None:
        return {"content": logprob_entries(logprobs)} if self.logprobs or self.top_logprobs else None


class Completion(OpenAIBody):
    prompt: str | Items[Count] | Annotated[Items[str | Items[Count]], Field(min_length=1, max_length=MOST_PROMPTS)]
    logprobs: Likeliest | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def requests(self, defaults: Defaults) -> list[Request]:
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = given if is_batch else [given]
        return [self.request(prompt, defaults, logprobs=self.logprobs, echo=self.echo) for prompt in prompts]

    def frame(self, name: str) -> dict[str, Any]:
        return _frame("cmpl", "text_completion", self.model or name)

    def whole_choice(self, answer: Answer) -> dict[str, Any]:
        return self._choice(answer.text("text"), [each for part in answer.parts for each in part.logprobs])

    def next_choice(self, step: Step | Report, calls: int) -> dict[str, Any] | None:
        if isinstance(step, Report):
            return self._choice("", [])
        return self._choice(step.piece, logprobs_of(step.piece)) if step.what == "grow" else None

    def _choice(self, text: str, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        given = {
            "tokens": [each.token for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [  # of two that read alike, the likelier is kept
                None if each.logprob is None else {other.token: other.logprob for other in each.likeliest[::-1]}
                for each in logprobs
            ],
        }
        return {"text": text, "logprobs": None if self.logprobs is None else given}


def logprob_entries(logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
    def entry(each: Logprob) -> dict[str, Any]:
        return {"token": each.token, "logprob": each.logprob, "bytes": list(each.spelling)}

    return [entry(each) | {"top_logprobs": list(map(entry, each.likeliest))} for each in logprobs]


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _frame(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _call(part: Part) -> dict[str, Any]:
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.name, "arguments": part.text}}


def _reason(report: Report) -> str:
    return "length" if report.ending != "stop" else "tool_calls" if report.calls else "stop"


def _usage(reports: list[Report]) -> dict[str, Any]:
    """A batch's counts are summed, and its other figures are those of its last prompt."""
    prompt, written, cached, reasoning = (
        sum(getattr(report, f"{name}_tokens") for report in reports)
        for name in ("prompt", "completion", "cached", "reasoning")
    )
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        **reports[-1].figures(),
    }
