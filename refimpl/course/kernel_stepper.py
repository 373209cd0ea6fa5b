"""A page that steps through one thread block, barrier by barrier. `kernel_stepper.html` is the page; this fills it."""

import inspect
import json
import textwrap
from importlib import resources
from typing import Any

from refimpl.course.pictures import show_page
from refimpl.course.watching.kernel_races import races
from refimpl.course.watching.kernel_traffic import SHARED, Access, Site, Traffic
from refimpl.support.errors import KVFlashError

MOST_COLUMNS = 128  # threads, or cells of shared memory


def step_through(traffic: Traffic, height: int = 640) -> None:
    """Show the first thread block of the first launch in `traffic`."""
    show_page(stepper_page(traffic), height)


def stepper_page(traffic: Traffic) -> str:
    if not traffic.launches or not traffic.launches[0].accesses:
        raise KVFlashError("there is nothing to step through: launch a kernel inside `with watching() as traffic`")
    launch = traffic.launches[0]
    block = launch.accesses[0].block
    accesses = [access for access in launch.accesses if access.block == block]
    barriers = max((launch.barriers.get((block, thread), []) for thread in range(launch.threads)), key=len)
    cells = dict(sorted({(access.cell, access.element) for access in accesses if access.array == SHARED}))  # in use
    if max(launch.threads, len(cells)) > MOST_COLUMNS:
        raise KVFlashError(f"the stepper draws at most {MOST_COLUMNS} threads, and as many cells of shared memory")

    lines: dict[tuple[str, int], str] = {}  # of the kernel, and of each device function that touches memory
    for code in dict.fromkeys([launch.kernel.py_func.__code__, *(access.site.code for access in accesses)]):
        source, first = inspect.getsourcelines(code)
        for number, text in enumerate(textwrap.dedent("".join(source)).split("\n"), first):  # a blank ends it
            lines.setdefault((code.co_filename, number), text)
    rows, columns = {place: row for row, place in enumerate(lines)}, {cell: column for column, cell in enumerate(cells)}

    def row_of(site: Site) -> int | None:
        return rows.get((site.code.co_filename, site.line))

    def described(access: Access) -> dict[str, Any]:
        return {
            "thread": access.thread,
            "writes": access.writes,
            "element": access.element,
            "cell": columns[access.cell] if access.array == SHARED else None,
            "value": "?" if access.value != access.value else f"{access.value:.3g}",
            "row": row_of(access.site),
        }

    racing = [writer for writer, _ in races(accesses) if writer.array == SHARED]
    steps = [
        {
            "accesses": [described(access) for access in accesses if access.barriers == step],
            "races": [columns[writer.cell] for writer in racing if writer.barriers == step],
            "barrier": row_of(barriers[step]) if step < len(barriers) else None,
        }
        for step in range(len(barriers) + 1)
    ]
    data = {
        "name": launch.kernel.py_func.__name__,
        "threads": launch.threads,
        "cells": list(cells.values()),
        "lines": [(number, text) for (_, number), text in lines.items()],
        "steps": steps,
    }
    page = resources.files(__package__).joinpath("kernel_stepper.html").read_text(encoding="utf-8")
    return page.replace("LAUNCH_AS_JSON", json.dumps(data).replace("<", "\\u003c"))  # so no text can end its element
