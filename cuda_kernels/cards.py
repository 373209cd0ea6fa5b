"""What differs between cards, and how to make one act as a smaller one, for tests."""

import os
from typing import NamedTuple

from refimpl.support.errors import KVFlashError


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int  # the most that a thread block can have


CARDS = {
    "sm_75": Card((7, 5), 64 << 10),  # T4, RTX 2080
    "sm_80": Card((8, 0), 163 << 10),  # A100
    "sm_86": Card((8, 6), 99 << 10),  # RTX 3090
    "sm_89": Card((8, 9), 99 << 10),  # RTX 4090
    "sm_90": Card((9, 0), 227 << 10),  # H100
    "sm_120": Card((12, 0), 99 << 10),  # RTX 5090
}


def forced_name() -> str:
    return os.environ.get("KVFLASH_AS_CARD", "")


def acting_as(real: Card) -> Card:
    """The card that kernels are chosen, sized and written for: the real one, unless KVFLASH_AS_CARD names another."""
    if not (name := forced_name()):
        return real
    within_reach = [
        known
        for known, card in CARDS.items()
        if card.capability <= real.capability and card.shared_bytes <= real.shared_bytes
    ]
    if name not in within_reach:
        raise KVFlashError(f"KVFLASH_AS_CARD is {name!r}, and this card can act only as {', '.join(within_reach)}")
    return CARDS[name]
