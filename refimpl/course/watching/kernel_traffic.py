"""The log of a simulated kernel's memory accesses, and the counts that explain its speed."""

import linecache
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from cuda_kernels.dialect import WARP, Kernel

SHARED = "shared"
LINE_BYTES = 128  # what the cache serves to a warp at once
BANKS, BANK_BYTES = 32, 4  # shared memory is dealt out to its banks a word at a time


class Site(NamedTuple):
    """A place in a kernel's code."""

    code: CodeType
    line: int
    columns: tuple[int, int]

    @property
    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()


class Layout(NamedTuple):
    """An array's name in the kernel, and the cells that it covers."""

    name: str
    shape: tuple[int, ...]
    first_cell: int = 0  # a thread block's shared arrays are numbered one after another


class Access(NamedTuple):
    """One thread's read or write of one element."""

    array: str  # the argument's name, or SHARED
    layout: Layout
    cell: int  # as if the array were flat
    byte: int
    value: Any
    writes: bool
    atomic: bool
    block: tuple[int, ...]  # the launch's number, then the thread block's index
    thread: int  # within its thread block
    barriers: int  # that the thread has passed
    warp_barriers: int
    site: Site

    @property
    def place(self) -> tuple[int, ...]:
        """The element's index."""
        return tuple(map(int, np.unravel_index(self.cell - self.layout.first_cell, self.layout.shape)))

    @property
    def element(self) -> str:
        return f"{self.layout.name}{list(self.place)}"


@dataclass
class Launch:
    """One run of a kernel."""

    kernel: Kernel
    threads: int  # in each thread block
    arguments: tuple
    accesses: list[Access] = field(default_factory=list)  # in the order in which they ran
    barriers: dict[tuple, list[Site]] = field(default_factory=dict)  # passed by each (block, thread)


@dataclass
class Traffic:
    """Reads and writes, in elements. An `array` is an argument such as "keys", or "shared"; "" is all global memory."""

    launches: list[Launch] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)  # "to the device" or "to the host", for each array that went

    @property
    def accesses(self) -> list[Access]:
        return [access for launch in self.launches for access in launch.accesses]

    def to(self, array: str = "") -> list[Access]:
        if not array:
            return [access for access in self.accesses if access.array != SHARED]
        return [access for access in self.accesses if f".{array}." in f".{access.array}."]

    def reads(self, array: str = "") -> int:
        return sum(not access.writes for access in self.to(array))

    def writes(self, array: str = "") -> int:
        return sum(access.writes for access in self.to(array))

    def loads(self, array: str = "") -> int:
        """Reads, with a thread's repeated reads of one cell counted once: a compiler would keep it in a register."""
        return len({(each.block, each.thread, each.array, each.cell) for each in self.to(array) if not each.writes})

    def longest_chain(self, array: str = "") -> int:
        """The most accesses that any one thread makes, one after another."""
        return max(Counter((access.block, access.thread) for access in self.to(array)).values(), default=0)

    def most_cells(self, array: str = "") -> int:
        """The most different cells that any one thread touches."""
        touched = {(access.block, access.thread, access.array, access.cell) for access in self.to(array)}
        return max(Counter((block, thread) for block, thread, _, _ in touched).values(), default=0)

    def requests(self, array: str = "") -> int:
        """Accesses of one instruction that fall in one line of the cache are coalesced into one request."""
        return sum(len({(each.array, each.byte // LINE_BYTES) for each in lanes}) for lanes in self._together(array))

    def bank_conflicts(self) -> int:
        """The most different words that one instruction wants from one bank of shared memory. 1 is no conflict."""
        words = [{access.byte // BANK_BYTES for access in lanes} for lanes in self._together(SHARED)]
        return max((max(Counter(word % BANKS for word in wanted).values()) for wanted in words), default=0)

    def _together(self, array: str) -> list[list[Access]]:
        """A warp's lanes run an instruction together: the n-th time that each reaches a place in the code."""
        turns: Counter[tuple] = Counter()
        instructions = defaultdict(list)
        for access in self.to(array):
            turns[place := (access.block, access.thread, access.site, access.writes)] += 1
            instructions[access.block, access.thread // WARP, access.site, access.writes, turns[place]].append(access)
        return list(instructions.values())

    def __str__(self) -> str:
        return (
            f"global memory: {self.reads():,} reads, {self.writes():,} writes; "
            f"shared memory: {self.reads(SHARED):,} reads, {self.writes(SHARED):,} writes"
        )


def quoted(*sites: Site) -> str:
    """Their lines of code, indented to follow a message."""
    return "".join(dict.fromkeys(f"\n    line {site.line}: {site.text}" for site in sites if site.text))
