"""Reading one tool call while the model writes it, in whichever family's form."""

from collections.abc import Callable, Iterator, Sequence

from refimpl.app.serving.calls.elements import Elements
from refimpl.app.serving.calls.forms import FORMS, GEMMA_QUOTE, JSON, Form, Tags
from refimpl.app.serving.calls.literals import Garbled, Literals
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.scanner import SPACE, Scanner
from refimpl.checkpoints.markers import untagged

Tag = Callable[[str], str]  # as `Tokenizer.tag`


class NoCall(Garbled):
    """What follows the opening does not even start like a call. The model only mentioned the marker."""


def _tagged(form: Form, tag: Tag) -> Form:
    tags = form.tags and Tags(*map(tag, form.tags))
    return Form(tag(form.opening), tag(form.closing), tag(form.head), tag(form.name_end), tags)


class CallReader:
    """`was_cut_off` says whether the text, once it has ended, was ended by a limit and not by the model."""

    def __init__(self, text: Scanner, tools: Sequence[Tool], tag: Tag, was_cut_off: Callable[[], bool]) -> None:
        self._text, self._tools, self._was_cut_off = text, {tool.name: tool for tool in tools}, was_cut_off
        self._forms, self._literals = [_tagged(form, tag) for form in FORMS], Literals(text, tag(GEMMA_QUOTE))
        self.fences = {form.opening: form.closing for form in self._forms} if tools else {}

    def read(self, opening: str) -> Iterator[str]:
        """The tool's name, and then the JSON of its arguments, in pieces. The last comes only once the call is certain.

        The opening fence has been read. Any ValueError means that there is no sound call.
        """
        text = self._text
        while text.take(opening):
            pass
        forms = (form for form in self._forms if form.opening == opening)
        form = next((form for form in forms if not form.head or text.take(form.head)), None)
        if form is None:
            raise NoCall
        elements = None
        try:
            if form.head == JSON.head:
                yield from self._envelope(form)
            else:
                yield from [(tool := self._name(form)).name, "{"]
                elements = Elements(text, form, tool) if form.tags else None
                yield from elements.members() if elements else self._object(tool)
        except RecursionError as error:
            raise Garbled from error
        if not (text.take(form.closing) or text.sees(opening) or (text.at_end() and not self._was_cut_off())):
            raise Garbled
        if elements:
            elements.check_nothing_is_left()
        yield "}"

    def _tool(self, name: str) -> Tool:
        """A call of a tool that is not on offer is delivered too, so that the client can tell the model."""
        return self._tools.get(name) or Tool(name)

    def _name(self, form: Form) -> Tool:
        text = self._text
        text.skip(SPACE)
        ends = [form.name_end] if form.name_end else [form.tags.key, form.closing] if form.tags else ["{"]
        name = untagged("".join(text.until([*ends, "\n"]))).strip()
        if not form.head and name not in self._tools:
            raise NoCall
        if not name or text.found is None or (form.head and text.found == "\n"):
            raise Garbled
        text.at -= 0 if form.name_end else len(text.found)
        return self._tool(name)

    def _object(self, tool: Tool, literals: Literals | None = None, text: Scanner | None = None) -> Iterator[str]:
        text = text or self._text
        literals = literals or (Literals(text, held=True) if tool.held else self._literals)
        if text.sees(*literals.quotes):  # the object is itself in a string, as in OpenAI's API
            inner = Scanner(iter(["".join(literals.string())]))
            yield from self._object(tool, Literals(inner), inner)
            if not inner.at_end():
                raise Garbled
        elif text.take("{"):
            yield from literals.members(lambda key: literals.typed_value(tool.types(key)))
        else:
            raise Garbled

    def _envelope(self, form: Form) -> Iterator[str]:
        """An object of "name" and "arguments". If the name comes last, the arguments are then read again."""
        text, literals = self._text, self._literals
        tool, arguments_at, sent = None, None, False
        while not (text.take("}") or text.sees(form.closing)):
            key = literals.key()
            if key == "name" and tool is None:
                yield from [(tool := self._tool(untagged("".join(literals.string())))).name, "{"]
            elif key in ("arguments", "parameters") and arguments_at is None:
                arguments_at, sent = text.at, tool is not None
                if tool:
                    yield from self._object(tool)
                else:
                    list(literals.value())
            elif key in ("id", "type"):
                list(literals.value())
            else:
                raise Garbled
            if not (text.take(",") or text.sees("}", form.closing)):
                raise Garbled
        if tool is None:
            raise Garbled
        if arguments_at is not None and not sent:
            end, text.at = text.at, arguments_at
            yield from self._object(tool)
            text.at = end
