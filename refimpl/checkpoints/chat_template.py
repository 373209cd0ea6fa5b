"""Rendering a checkpoint's chat template as transformers does. A template is untrusted, so it runs in a sandbox."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from refimpl.support.errors import KVFlashError

Messages = Sequence[Mapping[str, Any]]  # each has a "role", and whatever else the template reads, such as "content"
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)  # in this thread's CPU time


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Inside, a template fails once this thread has worked for so long. Some are quadratic in their messages."""
    token = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which looks at the deadline whenever a template looks something up."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _check_deadline()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _check_deadline()
        return super().getitem(obj, argument)

    def is_safe_callable(self, obj: Any) -> bool:
        _check_deadline()
        return super().is_safe_callable(obj)


def _check_deadline() -> None:
    if (deadline := _deadline.get()) is not None and time.thread_time() > deadline:
        raise TimeoutError("it takes too long on this request; send fewer messages or tools")


class _GenerationBlocks(Extension):
    """The tag `{% generation %}`, which marks the assistant's words for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


@lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(template)


def checked_messages(messages: Messages) -> list[dict[str, Any]]:
    """Without their null values, which a template would print as "None"."""
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise KVFlashError('messages must be a list of objects such as {"role": "user", "content": "Hello"}')
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def render_chat(template: str, messages: Messages, /, **variables: Any) -> str:
    given = {"messages": checked_messages(messages), "tools": None, "documents": None}
    try:
        return _compiled(template).render(given | variables)
    except Exception as error:  # a template can fail in any way that a Python expression can
        raise KVFlashError(f"the model's chat template failed: {' '.join(str(error).split())}") from error
