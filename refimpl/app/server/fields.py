"""What the requests of all the APIs have in common."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from refimpl.app.server.limits import check_shape, read_json
from refimpl.app.server.parts import Answer, Steps
from refimpl.app.serving.request import Request
from refimpl.app.serving.sampling_defaults import sampling_for
from refimpl.support.errors import KVFlashError

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or every bad item of a million would get an error of its own
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[Items[Stop], Field(max_length=64)]
Count = Annotated[int, Field(ge=0, le=2**31)]
Nothing = Annotated[list[Any], Field(max_length=0)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # these models only reason or do not


class Defaults(NamedTuple):
    """For what a request leaves out."""

    max_tokens: int
    generation: dict[str, Any]  # the checkpoint's own settings


def _nullable(schema: dict[str, Any]) -> None:
    for name in schema["properties"].keys() - set(schema.get("required", ())):
        schema["properties"][name] = {"anyOf": [schema["properties"][name], {"type": "null"}]}


class Strict(BaseModel):
    """A JSON object with these fields only, as an unknown one might be meant to change the answer. Null is absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True, json_schema_extra=_nullable)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Of the unknown fields only the first is kept, which is enough to refuse it by."""
        if not isinstance(given, dict):
            return given
        present = {name: value for name, value in given.items() if value is not None}
        unknown = present.keys() - {field.alias or name for name, field in cls.model_fields.items()}
        known = {name: value for name, value in present.items() if name not in unknown}
        return known | dict.fromkeys(sorted(unknown)[:1])


class TextPart(Strict):
    """The only kind of content that these models read."""

    type: Literal["text"]
    text: str
    cache_control: Any = None  # every prompt is cached
    citations: Nothing = []
    parsed_output: Any = None  # a client's own reading of the text


class HasText(Protocol):
    text: str


def text_of(content: str | Iterable[HasText]) -> str:
    """Many templates take only a string."""
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content)


def past_call(id_: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A call of an earlier answer, as templates take it."""
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_arguments(texts: list[str]) -> Iterator[dict[str, Any]]:
    """Those of earlier calls, which OpenAI's clients send as JSON in strings."""
    check_shape(",".join(texts).encode(), "the JSON in the tool calls' arguments")
    for text in texts:
        if not isinstance(arguments := read_json(text.encode() or b"{}", "the arguments field of a tool call"), dict):
            raise KVFlashError("the arguments of a tool call must be a JSON object, in a string")
        yield arguments


class TemplateSwitches(Strict):
    """The template's variables that a request may set."""

    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None

    def variables(self, thinking: bool | None) -> dict[str, Any]:
        """`thinking` is what the API's own fields say."""
        return ({} if thinking is None else {"enable_thinking": thinking}) | self.model_dump(exclude_none=True)


class Body(Strict):
    """The fields of any request for an answer. Each API adds its own, and says how a reply looks."""

    model: Annotated[str, Field(max_length=256)] = ""  # only echoed, as there is one
    stream: bool = False
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None  # 0 and -1 are no limit
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    # These change no answer.
    metadata: Any = None
    service_tier: Any = None
    session_id: Any = None

    def requests(self, defaults: Defaults) -> list[Request]:
        """One for each prompt."""
        raise NotImplementedError

    def whole(self, answers: list[Answer], name: str) -> dict[str, Any]:
        raise NotImplementedError

    def streamed(self, steps: Steps, name: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def failure(self, error: dict[str, Any]) -> str:
        """The event that ends a stream which has failed."""
        raise NotImplementedError

    def request(self, source: Any, defaults: Defaults, max_tokens: int | None = None, **others: Any) -> Request:
        penalties = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        given = self.model_dump(include={"temperature", "top_k", "top_p", *penalties})
        given["seed"] = None if self.seed is None else self.seed % 2**64
        given["max_tokens"] = next(n for n in (max_tokens, self.max_tokens, defaults.max_tokens) if n is not None)
        return Request(source, sampling_for(given, defaults.generation), min_p=self.min_p, **others)


def typed_event(kind: str, **fields: Any) -> str:
    """A server-sent event, as Anthropic's API and the Responses API write them."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
