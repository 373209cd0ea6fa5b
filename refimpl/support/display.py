"""What commands and benchmarks show on a terminal."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

# Control characters but the tab and the newline, those that reverse the text's direction, and undecodable bytes.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With whatever a terminal would obey, such as an escape code in a file's name, spelled out as in Python."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def note(*lines: str) -> None:
    """Anything that is not the result goes to standard error."""
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount done. The bar shows on a terminal only, and leaves no trace."""
    from rich.console import Console  # not at the top, as the entry point imports this file before it can catch Ctrl-C
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    options = {"transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    with Progress(*columns, console=console, refresh_per_second=2, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)


def residency_map(chunks: int, resident: Sequence[int], marked: Sequence[int] = (), mark: str = "F") -> str:
    """One character per chunk: `#` is resident and `.` is not. A marked chunk is a capital if it is resident."""
    present, special = set(resident), set(marked)
    return "".join((mark.lower() + mark if chunk in special else ".#")[chunk in present] for chunk in range(chunks))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Plain aligned columns, the first to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in (header, *rows)
    )
