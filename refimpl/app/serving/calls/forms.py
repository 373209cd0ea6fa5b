"""The markup of each family's replies. The parser, the grammar and the history all read these tables."""

from typing import NamedTuple


class Thought(NamedTuple):
    """The fences around reasoning."""

    opening: str
    closing: str
    label: str = ""  # a word that follows the opening


class Tags(NamedTuple):
    """Arguments as elements. A string is written bare and all else as JSON, so only the schema tells "7" from 7."""

    key: str
    key_end: str
    value: str
    value_end: str
    padding: str  # after each tag, and before `value_end`
    end: str  # of all the arguments


class Form(NamedTuple):
    """One way of writing a call: `opening`, `head`, the tool's name, `name_end`, the arguments, and `closing`."""

    opening: str
    closing: str
    head: str = ""
    name_end: str = ""
    tags: Tags | None = None  # without them, the arguments are one object


THOUGHTS = [
    Thought("<think>", "</think>"),  # Qwen, Laguna and SmolLM3
    Thought("<|channel>", "<channel|>", "thought"),  # Gemma 4
]

# Qwen2.5, Qwen3 and SmolLM3: {"name": "tide", "arguments": {"days": 2}}
JSON = Form("<tool_call>", "</tool_call>", "{")
# Qwen3.5 and Qwen3.6: <function=tide><parameter=days>2</parameter></function>, each on a line of its own
XML = Form(*JSON[:2], "<function=", ">", Tags("<parameter=", ">", "", "</parameter>", "\n", "</function>"))
# Gemma 4: call:tide{days:2}, with strings between two GEMMA_QUOTEs
GEMMA = Form("<|tool_call>", "<tool_call|>", "call:")
GEMMA_QUOTE = '<|"|>'
# Laguna: tide<arg_key>days</arg_key><arg_value>2</arg_value>
LAGUNA = Form(*JSON[:2], tags=Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "", ""))

FORMS = [JSON, XML, GEMMA, LAGUNA]
CALL_FENCES = {form.opening: form.closing for form in FORMS}
SIGNS = {"<function=": XML, "<arg_key>": LAGUNA, "<|tool_call>": GEMMA}  # by which a chat template shows its form

MARKUP = {
    *(fence for thought in THOUGHTS for fence in thought[:2]),
    *(part for form in FORMS for part in [*form[:4], *(form.tags or ())]),
    GEMMA_QUOTE,
}


def form_of(template: str) -> Form:
    return next((form for sign, form in SIGNS.items() if sign in template), JSON)
