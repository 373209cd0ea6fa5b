"""What the requests of both APIs have in common."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from refimpl.app.serving.sampling_defaults import sampling_for
from refimpl.app.serving.service import Service

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or every bad item of a million would get an error of its own
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[Items[Stop], Field(max_length=64)]
Count = Annotated[int, Field(ge=0, le=2**31)]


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
        unknown = {name for name in present if name not in cls.model_fields}
        known = {name: value for name, value in present.items() if name not in unknown}
        return known | dict.fromkeys(sorted(unknown)[:1])


class TextPart(Strict):
    """The only kind of content that these models read."""

    type: Literal["text"]
    text: str
    cache_control: Any = None  # every prompt is cached
    citations: Annotated[list[Any], Field(max_length=0)] = []


def text_of(content: str | Iterable[TextPart]) -> str:
    """Many templates take only a string."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class TemplateSwitches(Strict):
    """The template's variables that a request may set."""

    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None


class Sampling(Strict):
    """The fields of any request for an answer."""

    model: Annotated[str, Field(max_length=256)] = ""  # only echoed, as there is one
    stream: bool = False
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None  # 0 and -1 are no limit
    seed: int | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    # These change no answer.
    metadata: Any = None
    service_tier: Any = None
    session_id: Any = None

    def sampling(self, service: Service, default_max_tokens: int) -> dict[str, Any]:
        """Arguments for `Context.generate`."""
        penalties = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        given = self.model_dump(include={"temperature", "top_k", "top_p", *penalties})
        given["seed"] = None if self.seed is None else self.seed % 2**64
        given["max_tokens"] = default_max_tokens if self.max_tokens is None else self.max_tokens
        return sampling_for(given, service.context.model.generation)
