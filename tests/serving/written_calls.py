"""A call as each family's chat template writes it. This shares no code with the parser."""

import json

QUOTE = '<|"|>'
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def bare(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else "None" if value is None else json.dumps(value)


def as_json(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def as_python(name, arguments):
    return f"<tool_call>\n{ {'arguments': arguments, 'name': name}!r}\n</tool_call>"


def as_xml(name, arguments):
    inside = "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def as_gemma(name, arguments):
    return f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>"


def as_laguna(name, arguments):
    inside = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{bare(v)}</arg_value>\n" for k, v in arguments.items())
    return f"<tool_call>{name}\n{inside}</tool_call>"


WRITERS = [as_json, as_python, as_xml, as_gemma, as_laguna]
