"""A debugger session that types for itself, so that a lesson can show one without stopping."""

import io
import pdb
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

# A notebook puts a subclass in Pdb's place, which talks only to the notebook.
_Pdb = next(each for each in pdb.Pdb.__mro__ if each.__module__ == "pdb")


class _Typist:
    """A keyboard that shows on the screen what it types."""

    def __init__(self, commands: Iterable[str], screen: io.StringIO) -> None:
        self.commands, self.screen = iter(commands), screen

    def readline(self) -> str:
        command = f"{next(self.commands, 'continue')}\n"
        self.screen.write(command)
        return command


def scripted_debugger(commands: Iterable[str], screen: io.StringIO) -> pdb.Pdb:
    return _Pdb(stdin=_Typist(commands, screen), stdout=screen, nosigint=True, readrc=False)


@contextmanager
def typing_at_the_prompt(*commands: str) -> Iterator[None]:
    """Inside the block, `breakpoint()` starts Python's own pdb and gives it these commands. Prints the session."""
    screen = io.StringIO()
    debugger = scripted_debugger(commands, screen)
    with patch.object(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1))):
        yield
    print(screen.getvalue())
