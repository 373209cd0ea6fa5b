"""OpenAI's Responses API: its fields, and its replies. No response is stored, so a request brings its whole history."""

import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from refimpl.app.server.fields import (
    Body,
    Count,
    Defaults,
    Effort,
    Items,
    Likeliest,
    Nothing,
    Strict,
    TemplateSwitches,
    past_call,
    read_arguments,
    text_of,
    typed_event,
)
from refimpl.app.server.openai_api import Function, JsonSchema, PlainFormat, logprob_entries
from refimpl.app.server.parts import Answer, Part, Quiet, Step, Steps, logprobs_of
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.events import Report
from refimpl.app.serving.request import Chat, Request, Schema
from refimpl.support.errors import KVFlashError

WITH_LOGPROBS = "message.output_text.logprobs"
STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Words(Strict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: Nothing = []
    logprobs: Any = None
    parsed: Any = None


class Item(Strict):
    id: Any = None
    status: Any = None


class Said(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Words]
    phase: Any = None


class Reasoned(Item):
    type: Literal["reasoning"]
    content: Items[Words] = []
    summary: Items[Words] = []
    encrypted_content: Any = None  # only its maker can read it


class Called(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str
    parsed_arguments: Any = None


class Returned(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[Words]


def _typed(item: Any) -> Any:
    """A message may leave its type out."""
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


AnyItem = Annotated[Said | Reasoned | Called | Returned, Field(discriminator="type"), BeforeValidator(_typed)]


class FunctionTool(Function):
    type: Literal["function"]


class Namespace(Strict):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[FunctionTool]


class OfflineSearch(Strict):
    """Codex always offers a search of OpenAI's own index. There is none here, so the model is not told of it."""

    type: Literal["web_search"]
    external_web_access: bool


class NamedTool(Strict):
    type: Literal["function"]
    name: str


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]

    def wanted(self, place: str) -> Schema:
        return Schema(self.schema_, f"{place}.schema")


class TextOptions(Strict):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Strict):
    effort: Effort | None = None
    summary: Any = None  # the reasoning itself is returned


class Responses(Body):
    """A request to /v1/responses, and its reply."""

    input: str | Annotated[Items[AnyItem], Field(min_length=1)]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: Items[Annotated[FunctionTool | Namespace | OfflineSearch, Field(discriminator="type")]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = []
    top_logprobs: Likeliest = 0
    truncation: Literal["disabled"] = "disabled"
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    # These change no answer.
    store: bool = False
    stream_options: Any = None
    client_metadata: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    user: Any = None
    # A stream's state.
    _response: dict[str, Any]
    _numbers: Iterator[int]

    def requests(self, defaults: Defaults) -> list[Request]:
        choice, effort = self.tool_choice, self.reasoning.effort
        chat = Chat(
            self._messages(),
            self.chat_template_kwargs.variables(effort != "none" if effort else None),
            tools=[] if choice == "none" else list(self._offered.values()),
            must_call=choice.name if isinstance(choice, NamedTool) else choice == "required",
            one_call=isinstance(choice, NamedTool) or not self.parallel_tool_calls,
            format=self.text.format.wanted("text.format"),
        )
        logprobs = self.top_logprobs if self.top_logprobs or WITH_LOGPROBS in self.include else None
        return [self.request(chat, defaults, self.max_output_tokens, logprobs=logprobs)]

    @cached_property
    def _offered(self) -> dict[tuple[str, str], Tool]:
        """By namespace and name. The model sees a namespace only where a name is used twice."""
        tools = {}
        for index, each in enumerate(self.tools):
            if isinstance(each, FunctionTool):
                tools["", each.name] = each.tool(f"tools.{index}")
            elif isinstance(each, Namespace):
                for number, inner in enumerate(each.tools):
                    tools[each.name, inner.name] = inner.tool(f"tools.{index}.tools.{number}")
            elif each.external_web_access:
                raise KVFlashError(f"tools.{index}: this server has no web_search")
        uses = Counter(name for _, name in tools)
        return {
            (space, name): replace(tool, name=f"{space}__{name}") if space and uses[name] > 1 else tool
            for (space, name), tool in tools.items()
        }

    def _messages(self) -> list[dict[str, Any]]:
        """An answer's reasoning, text and calls are items of their own here, and one message to a template."""
        items = [Said(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        arguments = read_arguments([item.arguments for item in items if isinstance(item, Called)])
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        for item in items:
            if isinstance(item, Returned):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
                continue
            if isinstance(item, Said) and item.role != "assistant":
                messages.append({"role": "user" if item.role == "user" else "system", "content": text_of(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            answer = messages[-1]
            if isinstance(item, Called):
                tool = self._offered.get((item.namespace, item.name), item)
                answer.setdefault("tool_calls", []).append(past_call(item.call_id, tool.name, next(arguments)))
            elif isinstance(item, Said):
                answer["content"] += text_of(item.content)
            elif thought := text_of(item.content or item.summary):
                answer["reasoning_content"] = answer.get("reasoning_content", "") + thought
        return messages

    def whole(self, answers: list[Answer], name: str) -> dict[str, Any]:
        return self._finished(self._started(name), *answers[0])

    async def streamed(self, steps: Steps, name: str) -> AsyncIterator[str]:
        self._response, self._numbers, parts = self._started(name), count(), []
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)
        async for step in steps:
            if isinstance(step, Quiet):  # Codex takes a comment for silence
                yield self._event("in_progress", response=self._response)
            elif isinstance(step, Step):
                parts += [step.part] * (step.what == "close" and step.part.is_sound)
                for kind, fields in self._news(step):
                    yield self._event(kind, output_index=step.part.index, **fields)
            elif step.ending:
                response = self._finished(self._response, parts, step)
                yield self._event(response["status"], response=response)

    def failure(self, error: dict[str, Any]) -> str:
        reason = {"code": error["error"]["code"] or "server_error", "message": error["error"]["message"]}
        return self._event("failed", response=self._response | {"status": "failed", "error": reason})

    def _event(self, kind: str, **fields: Any) -> str:
        return typed_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _news(self, step: Step) -> Iterator[tuple[str, dict[str, Any]]]:
        """The events for a step. A call that was cut off is never done, as a client would then run it."""
        what, part, piece = step
        is_call, stream = part.kind == "call", STREAMS[part.kind]
        where = {"item_id": _id(part)} | ({} if is_call else {"content_index": 0})
        if what == "open":
            empty: dict[str, Any] = {} if is_call else {"content": []}
            yield "output_item.added", {"item": self._item(part) | {"status": "in_progress"} | empty}
            yield from [] if is_call else [("content_part.added", where | {"part": _content(part)})]
        elif what == "grow":
            scores = {"logprobs": logprob_entries(logprobs_of(piece))} if part.kind == "text" else {}
            yield f"{stream}.delta", where | {"delta": piece} | scores
        elif part.is_sound:
            whole = {"name": part.name, "arguments": part.text} if is_call else {"text": part.text}
            scores = {"logprobs": logprob_entries(part.logprobs)} if part.kind == "text" else {}
            yield f"{stream}.done", where | whole | scores
            yield from [] if is_call else [("content_part.done", where | {"part": _content(part)})]
            yield "output_item.done", {"item": self._item(part)}

    def _item(self, part: Part) -> dict[str, Any]:
        item = {"id": _id(part), "status": "completed"}
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_content(part)]}
        space, name = next((key for key, tool in self._offered.items() if tool.name == part.name), ("", part.name))
        call = {"type": "function_call", "call_id": f"call_{part.id}", "name": name, "arguments": part.text}
        return item | call | ({"namespace": space} if space else {})

    def _started(self, name: str) -> dict[str, Any]:
        echoed = self.model_dump(include={"instructions", "tools", "tool_choice", "parallel_tool_calls"})
        frame = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        unfinished: dict[str, Any] = {
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        return frame | {"model": self.model or name, "store": False} | echoed | unfinished

    def _finished(self, response: dict[str, Any], parts: list[Part], report: Report) -> dict[str, Any]:
        usage = {
            "input_tokens": report.prompt_tokens,
            "input_tokens_details": {"cached_tokens": report.cached_tokens},
            "output_tokens": report.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": report.reasoning_tokens},
            "total_tokens": report.prompt_tokens + report.completion_tokens,
        }
        cut_off = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = {"status": "completed"} if report.ending == "stop" else cut_off
        return response | ending | {"output": list(map(self._item, parts)), "usage": usage | report.figures()}


def _id(part: Part) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[part.kind] + part.id


def _content(part: Part) -> dict[str, Any]:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprob_entries(part.logprobs)}
