"""Turning the argument `policy`, a name or an object, into a policy whose results are checked."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import numpy as np

from refimpl.models.model import Model
from refimpl.policies.attention import Attention
from refimpl.policies.drafter.policy import Drafter
from refimpl.policies.from_file import described, policy_from_file
from refimpl.policies.lru import Lru
from refimpl.policies.policy import Evidence, Policy
from refimpl.policies.qk import QK
from refimpl.policies.scan import Scan
from refimpl.support.errors import KVFlashError, whole_number

BUILT_IN: dict[str, type[Policy]] = {"lru": Lru, "qk": QK, "drafter": Drafter, "scan": Scan, "attention": Attention}


def make_policy(policy: object, drafter: Model | Callable[[], Model] | None = None) -> "CheckedPolicy":
    """`policy` is a built-in one's name, "file.py:Class(arguments)", or an object with a `scores` method."""
    if policy == "drafter":
        if drafter is None:
            raise KVFlashError("the drafter policy needs a drafter, a small model; give one (drafter= or --drafter)")
        return CheckedPolicy(Drafter(drafter))
    if drafter is not None:
        raise KVFlashError('only the policy "drafter" uses a drafter; choose that policy, or give no drafter')
    if isinstance(policy, str):
        policy = _named(policy)
    if isinstance(policy, type) or not callable(getattr(policy, "scores", None)):
        raise KVFlashError(f"a policy is a name or an object with a scores(evidence) method, not {policy!r}")
    return CheckedPolicy(policy)


def _named(name: str) -> object:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    if ":" in name:
        return policy_from_file(name)
    raise KVFlashError(f"unknown policy {name!r}; choose one of {', '.join(BUILT_IN)}, or file.py:Class")


class SharedPolicy:
    """One policy object that may serve several contexts. They take turns, and each gets its own state back."""

    _by_id: ClassVar[WeakValueDictionary[int, "SharedPolicy"]] = WeakValueDictionary()  # a policy may be unhashable

    def __init__(self) -> None:
        self._user: Callable[[], CheckedPolicy | None] = lambda: None  # a weak reference
        self._set_aside: WeakKeyDictionary[CheckedPolicy, dict[str, np.ndarray]] = WeakKeyDictionary()

    @classmethod
    def of(cls, policy: object) -> "SharedPolicy":
        return cls._by_id.setdefault(id(policy), cls())

    def hand_to(self, user: "CheckedPolicy") -> None:
        if (last := self._user()) is user:
            return
        if last is not None:
            self._set_aside[last] = {key: copy.copy(value) for key, value in last.state().items()}
        self._user = lambda: None
        if user in self._set_aside:
            user.guarded("reset")
            user.guarded("restore", self._set_aside[user])
            del self._set_aside[user]
        self._user = ref(user)


class CheckedPolicy(Policy):
    """A guard around any object with `scores`. What it lacks comes from `Policy`, and a fault gets a clear error."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self._shared = SharedPolicy.of(inner)
        self.name = next((name for name, kind in BUILT_IN.items() if type(inner) is kind), type(inner).__name__)
        self.scoring = bool(getattr(inner, "scoring", True))
        self.every_pass = bool(getattr(inner, "every_pass", False))

    def scores(self, evidence: Evidence) -> np.ndarray | None:
        given = self._call("scores", evidence)
        if given is None:
            return None
        try:
            scores = np.asarray(given, np.float64)
        except (TypeError, ValueError) as error:
            raise KVFlashError(f"policy {self.name} must return numbers on the host, not {type(given)}") from error
        if scores.shape != (evidence.chunks,):
            raise KVFlashError(
                f"policy {self.name} returned scores of shape {scores.shape}; "
                f"it must return one per chunk, shape ({evidence.chunks},)"
            )
        return scores

    def interval(self, length: int) -> int:
        return whole_number(f"the interval of policy {self.name}", self._call("interval", length), least=0)

    def reset(self) -> None:
        self._call("reset")

    def rewind(self, length: int) -> None:
        self._call("rewind", length)

    def state(self) -> dict[str, np.ndarray]:
        state = self._call("state")
        if not isinstance(state, dict):
            raise KVFlashError(f"state() of policy {self.name} must return a dict of NumPy arrays, not {type(state)}")
        return state

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self._call("restore", state)

    def _call(self, name: str, *arguments: object) -> Any:
        self._shared.hand_to(self)
        return self.guarded(name, *arguments)

    def guarded(self, name: str, *arguments: object) -> Any:
        method: Callable[..., Any] = getattr(self.inner, name, None) or getattr(super(), name)
        try:
            return method(*arguments)
        except KVFlashError:
            raise
        except MemoryError as error:
            cure = "lower the pool or max_ctx, or use lru, which takes none"
            raise KVFlashError(f"policy {self.name} ran out of memory ({error}); {cure}") from error
        except Exception as error:
            file = getattr(getattr(method, "__code__", None), "co_filename", None)
            raise KVFlashError(f"{name}() of policy {self.name} raised {described(error, file)}") from error
