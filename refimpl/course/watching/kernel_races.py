"""Finding data races in a launch's log.

Whether a missing barrier spoils an answer is a matter of luck. Whether two threads touched the same cell with no
barrier between them is not, so this finds it every time.
"""

from collections import defaultdict
from collections.abc import Iterator

from cuda_kernels.dialect import WARP
from refimpl.course.watching.kernel_traffic import SHARED, Access, Launch, quoted


class Race(AssertionError):
    """A data race: the result would depend on the order in which threads happen to run."""


def check_races(launch: Launch) -> None:
    _check_barriers(launch)
    for writer, other in races(launch.accesses):
        raise Race(_described(writer, other, launch.accesses) + quoted(writer.site, other.site))


def races(accesses: list[Access]) -> Iterator[tuple[Access, Access]]:
    """For each cell that has a race, a write and another thread's access that nothing puts in order with it."""
    touches = defaultdict(list)
    for access in accesses:
        scope = (access.block, access.barriers) if access.array == SHARED else ()
        touches[scope, access.array, access.cell].append(access)
    for of_cell in touches.values():
        pairs = ((one, other) for one in of_cell if one.writes for other in of_cell if _conflict(one, other))
        if pair := next(pairs, None):
            yield pair


def _conflict(writer: Access, other: Access) -> bool:
    if (writer.atomic and other.atomic) or (other.writes and other.value == writer.value):
        return False  # whichever of two equal writes lands last, the cell ends the same
    if writer.block != other.block:
        return True
    same_warp = writer.thread // WARP == other.thread // WARP
    ordered = writer.barriers != other.barriers or (same_warp and writer.warp_barriers != other.warp_barriers)
    return writer.thread != other.thread and not ordered


def _check_barriers(launch: Launch) -> None:
    for block in dict.fromkeys(block for block, _ in launch.barriers):
        paths = [launch.barriers.get((block, thread), []) for thread in range(launch.threads)]
        longest = max(paths, key=len)
        for thread, path in enumerate(paths):
            if path != longest:
                site = next(site for turn, site in enumerate(longest) if path[turn : turn + 1] != [site])
                raise Race(
                    f"thread {thread} misses the barrier on line {site.line}. Every thread of the thread block must "
                    "reach it, so keep it out of any `if` or loop that only some threads enter." + quoted(site)
                )


def _described(writer: Access, other: Access, accesses: list[Access]) -> str:
    element, verb = writer.element, "writes" if other.writes else "reads"
    if writer.block != other.block:
        return (
            f"a race: one thread block writes {element} on line {writer.site.line} and another {verb} it on line "
            f"{other.site.line}. Thread blocks cannot wait for each other, so give each its own elements."
        )
    if writer.site == other.site:
        return (
            f"a race: threads {writer.thread} and {other.thread} both update {element} on line {writer.site.line}. On "
            "a GPU they do so at the same moment, and one of the results is lost. Give each cell one writer."
        )
    stretch = writer.block, writer.thread, writer.barriers, other.site
    before = accesses[: accesses.index(writer)]
    if not other.writes and any((each.block, each.thread, each.barriers, each.site) == stretch for each in before):
        return (  # the writer ran that read too, so the read comes first in the code
            f"a race: thread {other.thread} reads {element} on line {other.site.line}, and then thread {writer.thread} "
            f"goes on to overwrite it on line {writer.site.line}, with no barrier between them."
        )
    return (
        f"a race: thread {writer.thread} writes {element} on line {writer.site.line} and thread {other.thread} "
        f"{verb} it on line {other.site.line}, with no barrier between them."
    )
