"""A tool that is on offer, and what its JSON schema says about the types of its arguments."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Types = frozenset[str]
ANY: Types = frozenset(["string", "integer", "number", "boolean", "null", "array", "object"])
NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}


def type_of(value: Any) -> str:
    return NAMES.get(type(value), "null")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. Its schema comes from a client, so any part of it may be malformed."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False  # its calls must fit the schema
    place: str = "tools"  # of the schema in the request, for errors
    listed: bool = True  # in the template's list of tools. A deferred tool is described later, in a tool's result
    held: bool = False  # a grammar holds this answer's calls to the schema

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @cached_property
    def properties(self) -> dict[str, Any]:
        """Each argument's schema, wherever among the alternatives it is declared."""
        declared: dict[str, list[Any]] = {}
        waiting, seen = [self.parameters], set()
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                waiting += [
                    self._target(schema),
                    *(s for key in ("allOf", "anyOf", "oneOf") for s in _listed(schema.get(key))),
                ]
                for key, each in own.items() if isinstance(own := schema.get("properties"), dict) else ():
                    declared.setdefault(key, []).append(each)
        return {key: {"anyOf": schemas} for key, schemas in declared.items()}

    def types(self, key: str) -> Types:
        """The types that an argument may have."""
        return self._types(self.properties.get(key), {})

    def bare_choices(self, key: str) -> list[str | None] | None:
        """The spellings of an argument that is just a string or null, where None stands for any text.

        For all other arguments there is no list, and a grammar has them written as JSON.
        """
        choices: list[str | None] = []
        waiting, seen = [self.properties.get(key)], set()
        while waiting:
            if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
                return None
            seen.add(id(schema))
            keywords, types = schema.keys() - ANNOTATIONS, self._types(schema, {})
            if keywords in ({"$ref"}, {"anyOf"}):
                waiting += _listed(schema.get("anyOf", self._target(schema)))
            elif not (keywords <= {"type", "enum"} and types <= {"string", "null"}):
                return None
            elif "enum" in schema:
                choices += ["null" if each is None else each for each in schema["enum"] if type_of(each) in types]
            else:
                choices.append(None if "string" in types else "null")
        return choices

    def _types(self, schema: Any, known: dict[int, Types]) -> Types:
        if not isinstance(schema, dict) or id(schema) in known:
            return known.get(id(schema), ANY)
        known[id(schema)] = types = ANY  # in case it refers to itself
        if "type" in schema:
            named = {str(name).lower() for name in _listed(schema["type"])} | (
                {"null"} if schema.get("nullable") else set()
            )
            types = types & (named | {"integer"} if "number" in named else named) or ANY
        if "enum" in schema or "const" in schema:
            types &= {type_of(value) for value in _listed(schema.get("enum", [schema.get("const")]))}
        for each in [self._target(schema), *_listed(schema.get("allOf"))]:
            types &= self._types(each, known)
        for key in ("anyOf", "oneOf"):
            types &= {name for each in _listed(schema.get(key)) for name in self._types(each, known)}
        known[id(schema)] = types
        return types

    def _target(self, schema: dict[str, Any]) -> Any:
        """What its `$ref` points to, within the tool's own schema; or None."""
        start, *steps = unquote(str(schema.get("$ref"))).split("/")
        target: Any = self.parameters if start == "#" else None
        for step in steps:
            children = {str(index): each for index, each in enumerate(target)} if isinstance(target, list) else target
            target = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        return target
