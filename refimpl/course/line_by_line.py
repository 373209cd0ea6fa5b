"""Watching one token go through a model's real source: with the shape of every array, or in the debugger."""

import inspect
import io
import os
import sys
import textwrap
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from refimpl.course.fixtures import CLONE, Fixture
from refimpl.course.kernel_debugger import scripted_debugger
from refimpl.course.pictures import show_source
from refimpl.course.plain_cache import PlainCache

POSITION = 20  # of the token that is watched: beyond every fixture's sliding window


def cache_before(fixture: Fixture, position: int = POSITION) -> PlainCache:
    cache = PlainCache(fixture.model)
    for token in fixture.ids[:position]:
        cache.run(token)
    return cache


def step_through(fixture: Fixture, part: Any) -> dict[str, list[int]]:
    """Show the source of a part of the model, and under each line the arrays that it made for one token.

    `part` is a layer, a piece of one, or a method of the model. Returns each variable's last shape.
    """
    method = part if inspect.ismethod(part) else part.__call__
    made = _arrays_made_by_line(method, cache_before(fixture), fixture.ids[POSITION])
    lines, first = inspect.getsourcelines(method)
    statements = {line for _, _, line in method.__code__.co_lines()}

    listing = [f"# {method.__qualname__}, in {Path(method.__code__.co_filename).name}"]
    for number, line in enumerate(textwrap.dedent("".join(lines)).splitlines(), first):
        listing.append(line + "  # (not run)" * (number in statements and number not in made))
        if shapes := ", ".join(f"{name} {shape}" for name, shape in made.get(number, {}).items()):
            indent = len(line) - len(line.lstrip()) + 4 * (number == first)
            listing.append(f"{' ' * indent}#   -> {shapes}")
    show_source("\n".join(listing))
    return {name: shape for shapes in made.values() for name, shape in shapes.items()}


def _arrays_made_by_line(method: Any, cache: PlainCache, token: int) -> dict[int, dict[str, list[int]]]:
    """As a debugger does, this has Python call it before each line of the method, and looks at the variables."""
    made: dict[int, dict[str, list[int]]] = {}
    before: dict[str, Any] = {}
    last_line = method.__code__.co_firstlineno

    def on_call(frame: FrameType, *_: Any) -> Any:
        return on_line if frame.f_code is method.__code__ and frame.f_locals["self"] is method.__self__ else None

    def on_line(frame: FrameType, event: str, result: Any) -> Any:
        nonlocal before, last_line
        now = {name: x for name, x in [*frame.f_locals.items(), ("result", result)] if isinstance(x, np.ndarray)}
        new = {name: list(x.shape) for name, x in now.items() if x is not before.get(name)}
        made.setdefault(last_line, {}).update(new)
        before, last_line = now, frame.f_lineno
        return on_line

    debugger = sys.gettrace()
    sys.settrace(on_call)
    try:
        cache.run(token)
    finally:
        sys.settrace(debugger)
    return made


def debugger_session(commands: list[str], function: Any, *arguments: Any) -> str:
    """Do `pdb.runcall(function, *arguments)`, type these commands, and return what the terminal would show."""
    screen, debugger = io.StringIO(), sys.gettrace()
    try:
        scripted_debugger(commands, screen).runcall(function, *arguments)
    finally:
        sys.settrace(debugger)
    return screen.getvalue().replace(f"{CLONE}{os.sep}", "")
