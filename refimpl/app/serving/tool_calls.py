"""Reading the tool calls that a model writes. Its chat template writes them back."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from refimpl.checkpoints.markers import untagged

CALL_FENCES = {"<tool_call>": "</tool_call>", "<|tool_call>": "<tool_call|>"}  # Qwen's; Gemma's
GEMMA_QUOTE = '<|"|>'


class ToolCall(NamedTuple):
    """A request that the caller run one of its tools."""

    name: str
    arguments: dict[str, Any]


def parse_call(tagged_body: str, tools: Sequence[dict[str, Any]], quote: str = GEMMA_QUOTE) -> ToolCall | None:
    """From the text between the fences; None if it is no call. `tools` are as OpenAI's API lists them."""
    body = untagged(tagged_body)
    try:
        if tagged := re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", body, re.DOTALL):  # Qwen3.5, 3.6
            call = ToolCall(tagged[1], _tagged_arguments(tagged[2], _parameters_of(tagged[1], tools)))
        elif braced := re.fullmatch(r"\s*call:([^{\s]+)(\{.*\})\s*", tagged_body, re.DOTALL):  # Gemma 4
            call = ToolCall(braced[1], json.loads(_gemma_as_json(braced[2], quote)))
        else:  # Qwen2.5 and Qwen3
            plain = json.loads(body)
            call = ToolCall(plain["name"], plain.get("arguments", {}))
        json.dumps(call, allow_nan=False, ensure_ascii=False).encode()  # it must go out as JSON again
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return call if isinstance(call.name, str) and isinstance(call.arguments, dict) else None


def _parameters_of(name: str, tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    functions = (tool["function"] for tool in tools)
    schema: Any = next((function.get("parameters", {}) for function in functions if function["name"] == name), {})
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _tagged_arguments(text: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Strings are written bare and all else as JSON, so only the schema tells "7" from 7."""
    arguments = {}
    for name, value in re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", text, re.DOTALL):
        schema = parameters.get(name)
        kinds = [each.get("type") for each in schema.get("anyOf", [schema])] if isinstance(schema, dict) else []
        try:
            arguments[name] = value if "string" in str(kinds) and value != "null" else json.loads(value)
        except ValueError:
            arguments[name] = {"True": True, "False": False, "None": None}.get(value, value)
    return arguments


def _gemma_as_json(text: str, quote: str) -> str:
    """Gemma leaves its keys bare, and puts its strings, unescaped, between quote tokens."""
    parts = list(map(untagged, text.split(quote)))
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[0::2] = (re.sub(r"([{,])\s*([^\s{}\[\],:][^{}\[\],:]*):", r'\1"\2":', part) for part in parts[0::2])
    return "".join(parts)
