"""The policies that a run compares, with the controls that every table has."""

import argparse
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.policies.from_file import neighbours_of, parts_of
from refimpl.policies.policy import Evidence, Policy
from refimpl.policies.registry import make_policy
from refimpl.support.errors import KVFlashError

FULL = "full cache"
CONTROLS = ("lru", "random")


class Contender(NamedTuple):
    make: Callable[[], object]  # a new policy, for each text
    origin: str  # a hash of its files or its drafter: when that changes, its earlier results are void


class Random(Policy):
    """A policy that chooses at random. The draw depends on the text alone, so a run can be repeated."""

    def scores(self, evidence: Evidence) -> np.ndarray:
        seed = zlib.crc32(np.array(evidence.tokens + evidence.upcoming, "<i4").tobytes())
        return np.random.default_rng(seed).random(evidence.chunks)


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--policies", nargs="+", metavar="NAME", help="names or file.py:Class (default: qk, scan, and drafter if given)"
    )
    add("--drafter", metavar="MODEL", help="the small model for the drafter policy")


def load_drafter(args: argparse.Namespace, model: Model, length: int) -> Model | None:
    """For texts of up to `length` of the model's tokens."""
    if args.drafter is None:
        return None
    drafter = model if args.drafter == args.model else load_model(args.drafter, model.device.name)
    if drafter.max_ctx < length:
        raise KVFlashError(f"the drafter reads at most {drafter.max_ctx:,} tokens, and this run needs {length:,}")
    return drafter


def chosen_policies(
    args: argparse.Namespace, drafter: Model | None, controls: Sequence[str] = CONTROLS
) -> dict[str, Contender]:
    names = args.policies or ["qk", "scan", *(["drafter"] if drafter else [])]
    if drafter and "drafter" not in names:
        raise KVFlashError("--drafter is for the drafter policy; add it to --policies")
    return {name: _contender(name, drafter if name == "drafter" else None) for name in [*controls, *names]}


def _contender(name: str, drafter: Model | None) -> Contender:
    def make() -> object:
        return Random() if name == "random" else make_policy(name, drafter).inner

    make()  # so that a mistake stops the run at its start
    if ":" in name:
        path, _, _ = parts_of(name)
        neighbours = sorted(file for files in neighbours_of(path).values() for file in files)
        return Contender(make, xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in [path, *neighbours])))
    return Contender(make, drafter.fingerprint if drafter else "")
