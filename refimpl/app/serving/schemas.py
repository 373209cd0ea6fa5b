"""Checking a client's JSON schema before llguidance compiles it. A long chain of references would crash that."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from llguidance import LLMatcher

from refimpl.app.serving.request import Schema
from refimpl.support.errors import KVFlashError

MOST_OBJECTS, MOST_VALUES = 800, 2_500  # in one schema
MOST_CHARACTERS = 150_000  # of all the schemas that an answer is held to
OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,40}"}  # bounded, or a model could write blanks for ever
BY_NAME = ("$defs", "definitions", "properties", "patternProperties")  # keywords whose values are named schemas
IN_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")


def json_rule(schema: dict[str, Any]) -> str:
    """In llguidance's dialect of Lark."""
    return f"%json {json.dumps(schema | {'x-guidance': OPTIONS})}"


def definitions(root: dict[str, Any]) -> dict[str, Any]:
    """What a part of a schema needs with it, to stand alone."""
    return {key: root[key] for key in BY_NAME[:2] if key in root}


def check_total(schemas: Sequence[Schema]) -> None:
    size = 0
    for schema, place in schemas:
        if (size := size + len(json.dumps(schema))) > MOST_CHARACTERS:
            raise KVFlashError(f"{place}: the schemas up to here have over {MOST_CHARACTERS:,} characters")


def check_schema(schema: dict[str, Any], place: str) -> None:
    """Refuse a schema that an answer cannot be held to, and name the innermost part of it that is at fault."""
    objects = 0
    for count, (value, path) in enumerate(_values(schema, place), start=1):
        if (objects := objects + isinstance(value, dict)) > MOST_OBJECTS or count > MOST_VALUES:
            raise KVFlashError(f"{place}: the schema has over {MOST_OBJECTS:,} objects or {MOST_VALUES:,} values")
        if path.endswith(".$ref") and isinstance(value, str) and not value.startswith("#"):
            raise KVFlashError(f"{path}: only references within the schema are supported")
    if fault := _fault(schema):
        part, shared = schema, definitions(schema)
        while inner := next((each for each in _parts(part) if _fault(shared | each[0]) == fault), None):
            part, place = inner[0], f"{place}.{inner[1]}"
        raise KVFlashError(f"{place}: this schema is not supported: {fault}")


def _fault(schema: dict[str, Any]) -> str:
    """The compiler's complaint, without its quotation of the grammar; or ""."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {json_rule(schema)}")
    return " ".join(messages[0].partition("\n   1 |")[0].rpartition("JSON schema: ")[2].split())[:300] if failed else ""


def _values(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    yield value, path
    for key, child in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        yield from _values(child, f"{path}.{str(key)[:40]}")


def _parts(schema: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """The schemas directly inside one, each with its path from there."""
    for keyword, value in schema.items():
        if keyword in BY_NAME and isinstance(value, dict):
            parts = [(each, f"{keyword}.{name}") for name, each in value.items()]
        elif keyword in IN_LISTS and isinstance(value, list):
            parts = [(each, f"{keyword}.{index}") for index, each in enumerate(value)]
        else:
            parts = [(value, keyword)] if keyword in ("items", "additionalProperties") else []
        yield from ((each, path) for each, path in parts if isinstance(each, dict))
