"""The one loop that joins a model, its caches and a policy. `minimal.py` is the same in miniature."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from refimpl.cache.snapshot import Snapshot, open_snapshot, write_snapshot
from refimpl.decoding.gates import make_gate
from refimpl.decoding.sampling import Constraint, Penalties, Sampler
from refimpl.decoding.speculation.proposers.pool_draft import drafts_can_pay
from refimpl.decoding.speculation.speculator import make_stepper, saved_proposer
from refimpl.defaults import default_policy, default_proposer, sized_settings
from refimpl.models.model import Model, checked_model
from refimpl.paging.listener import Listener
from refimpl.paging.page_table import PageTable
from refimpl.policies.policy import Evidence
from refimpl.policies.registry import BUILT_IN, make_policy
from refimpl.sequence import Mark, Parked
from refimpl.support.errors import FilePath, KVFlashError, token_ids, whole_number
from refimpl.support.interrupts import uninterrupted
from refimpl.support.tensor_file import nest, unnest

# The details of a snapshot that has none, such as an entry of the prefix cache.
DEFAULT_DETAILS: dict[str, Any] = {
    "policy": "scan", "countdown": None, "notes": {}, "proposer": None, "gate": "ema", "tree": None
}  # fmt: skip


@dataclass(frozen=True)
class Stats:
    """A context's figures: bytes as they are now, and counts and seconds since it was made, loaded or reset."""

    pool_bytes: int  # K and V, allocated on the device
    resident_bytes: int  # the part of that which holds chunks
    host_bytes: int
    page_outs: int
    page_ins: int
    reselects: int  # those that were not skipped
    rescoring_seconds: float
    rounds: int = 0  # passes of the target that verified guesses
    guesses: int = 0  # in a tree, its nodes less the root
    accepted: int = 0

    @property
    def tokens_per_round(self) -> float | None:
        """The mean number of tokens that a round adds: its root and its accepted guesses."""
        return 1 + self.accepted / self.rounds if self.rounds else None

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.guesses if self.guesses else None


class Context:
    """One text, read and continued by a model whose KV cache lives in a pool of fixed size.

    It gives the full cache's answer, unless a policy is named. That trades the chunks outside the pool for speed.

    pool            slots on the device, a multiple of `chunk`; None is the full cache. "auto" is the full cache if it
                    fits and otherwise the largest pool that does, but under a named policy it is 768
    policy          "lru", "qk", "drafter", "scan", "attention" (for exact mode), or an object like `Policy`
    kv              "f32", "f16", "q8_0", "q4_0" or "tq3_0"; None is the device's default
    chunk           the positions that are paged together
    sinks, tail     how many chunks stay resident at the start of the text, and before the one being written
    tau             the fewest generated tokens between two reselects
    max_ctx         the longest text; None is the model's own limit
    placement_seed  shuffles the order in which blocks are handed out, which changes no result
    drafter         for the "drafter" policy: a model, or a function that loads one when it is first needed
    proposer        guesses tokens, to be verified in one pass: from `load_proposer`, or any object with `propose`
    gate            what stops speculation that does not pay: "ema", "entropy" or None. "auto" is "ema", but None for
                    the pool's own drafts, which stop by themselves
    tree            verify a tree of this many guesses, not a chain
    batch           how many chunks prefill runs at once; None is 1 on the CPU, and 1,024 positions' worth on a GPU
    exact           attend to the absent chunks too, by streaming them; None is True unless a policy is named. On a
                    GPU the pool then drafts, unless `proposer=False`
    """

    def __init__(
        self,
        model: Model,
        pool: int | Literal["auto"] | None = "auto",
        policy: object = None,
        kv: str | None = None,
        chunk: int = 64,
        sinks: int = 1,
        tail: int = 4,
        tau: int = 64,
        max_ctx: int | None = None,
        placement_seed: int | None = None,
        drafter: Model | Callable[[], Model] | None = None,
        proposer: object = None,
        gate: object = "auto",
        tree: int | None = None,
        batch: int | None = None,
        exact: bool | None = None,
    ) -> None:
        self.model = model
        others = {"chunk": chunk, "sinks": sinks, "tail": tail, "tau": tau, "placement_seed": placement_seed}
        exact = policy in (None, "attention") and drafter is None if exact is None else exact
        self.settings = sized_settings(
            model, pool, exact, [drafter, proposer], kv=kv, max_ctx=max_ctx, batch=batch, **others
        )
        proposer = default_proposer(model, self.settings) if proposer is None else proposer
        if policy is None:
            policy = default_policy(self.settings, proposer) if drafter is None else "drafter"
        self._policy = make_policy(policy, drafter)
        if self._policy.every_pass and not exact:
            raise KVFlashError(
                f"policy {self._policy.name} reads what only exact mode measures; give exact=True (--exact)"
            )
        self._gate = make_gate(gate, proposer)
        self._stepper = make_stepper(model, self.settings, proposer, self._gate, tree)
        self.sequence = self._stepper.sequence
        self.listen(Listener())
        self.reset()

    def reset(self) -> None:
        """Forget the text and its pins. The memory stays allocated."""
        with uninterrupted():
            self._policy.reset()
            self.sequence.reset()
            self._stepper.reset(self)
            self._countdown: int | None = None  # generated tokens until the next reselect
            self.notes: dict[str, Any] = {}  # the caller's own JSON values, kept in snapshots
            self._reselects, self._rescoring_seconds = 0, 0.0
            self.stop_reason: Literal["stop", "max_tokens", "max_ctx"] | None = None  # of the last `generate`

    def __len__(self) -> int:
        return len(self.sequence.tokens)

    def __bool__(self) -> bool:
        return True  # even when empty

    @property
    def tokens(self) -> list[int]:
        return list(self.sequence.tokens)

    def tokens_from(self, start: int) -> list[int]:
        """`tokens[start:]`, without copying the rest."""
        return self.sequence.tokens[start:]

    @property
    def page_table(self) -> PageTable:
        """A copy, so changing it changes nothing."""
        return self.sequence.table.copy()

    def check_room(self, length: int) -> None:
        self.sequence.check_room(length)

    def host_need(self, length: int) -> tuple[int, int]:
        return self.sequence.pager.host_need(length)

    @property
    def logits(self) -> np.ndarray | None:
        """For the next token: float32 [V]. None while the context is empty."""
        return None if self.sequence.logits is None else self.model.device.download(self.sequence.logits)

    @property
    def policy_name(self) -> str:
        return self._policy.name

    def resident_chunks(self) -> list[int]:
        return self.sequence.table.resident()

    @property
    def scores(self) -> dict[int, float]:
        """The policy's score for each chunk that competed in the last reselect."""
        return dict(self.sequence.table.scores)

    @property
    def stats(self) -> Stats:
        pager = self.sequence.pager
        return Stats(
            pool_bytes=self.settings.blocks * pager.pool.block_bytes,
            resident_bytes=len(pager.table.block_of) * pager.pool.block_bytes,
            host_bytes=pager.host.nbytes,
            page_outs=pager.event_counts["page_out"],
            page_ins=pager.event_counts["page_in"],
            reselects=self._reselects,
            rescoring_seconds=self._rescoring_seconds,
            **self._stepper.counts,
        )

    def pin(self, start: int, stop: int) -> None:
        """Keep positions start to stop - 1 resident. Absent ones are recalled now; future ones stay once written."""
        start = whole_number("a pin's start", start, least=0)
        stop = whole_number("a pin's stop", stop, least=start + 1)
        if stop > self.settings.max_ctx:
            raise KVFlashError(f"cannot pin up to {stop:,}: max_ctx is {self.settings.max_ctx:,}")
        self._stepper.drop_guesses()
        self.sequence.pager.pin(start, stop)

    def unpin(self, start: int = 0, stop: int | None = None) -> None:
        """Release the chunks that hold any of positions start to stop - 1; by default, all. Nothing moves yet."""
        start = whole_number("a pin's start", start, least=0)
        stop = self.settings.max_ctx if stop is None else whole_number("a pin's stop", stop, least=start + 1)
        self.sequence.pager.unpin(start, min(stop, self.settings.max_ctx))

    def listen(self, listener: Listener) -> None:
        """Report every move of the pager to this listener, in place of the last one."""
        self.listener = self.sequence.pager.listener = listener

    def feed(
        self,
        ids: Iterable[int],
        lookahead: bool | int = False,
        all_logits: bool = False,
        *,
        progress: Callable[[int], object] | None = None,
    ) -> np.ndarray:
        """Read tokens, and return the logits after the last [V], or with `all_logits` after each [len(ids), V].

        Use `lookahead` when the ids end in a question: what it asks about is recalled before it is read. Give the
        question's length if you know it; True probes as many tokens as it can.
        `progress` is called with the context's length after each batch.
        """
        ids = token_ids(ids, self.model.vocab_size)
        if not ids:
            raise KVFlashError("the prompt is empty; give at least one token")
        probed = min(self.settings.probed(lookahead), len(ids))
        self.sequence.check_room(len(self) + len(ids))
        self._stepper.drop_guesses()

        rows: list[np.ndarray] = []

        def prefill(part: list[int]) -> None:
            for length in self.sequence.feed(part, rows if all_logits else None):
                if progress:
                    progress(length)

        ending = len(ids) - min(probed, self.settings.recent)
        start = ending if self._policy.every_pass else len(ids) - probed  # such a policy needs no probe
        prefill(ids[:start])
        with self._whole_question(len(ids) - start):
            if probed and not self._policy.every_pass:
                self._reselect(upcoming=ids[start:])
            for stop in reversed(range(ending, start, -self.settings.chunk)):
                prefill(ids[max(stop - self.settings.chunk, start) : stop])
                self.keep_best(self.scores)  # each chunk that a long question opens evicts one that was recalled for it
            with self.sequence.cache.measuring(self._follows_attention):
                prefill(ids[ending:])
        return np.array(rows) if all_logits else self.model.device.download(self.sequence.logits)

    def generate(
        self,
        max_tokens: int,
        temperature: float = 0.0,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        constrain: Constraint | None = None,
    ) -> Iterator[int]:
        """Continue the text. A token is in the context by the time that it is yielded, a stop token too.

        `stop` is the ids that end the answer: None is the model's own, and [] is none.
        `constrain` is given each next token's logits in NumPy, and returns those to sample from: [V] -> [V].
        """
        max_tokens = whole_number("max_tokens", max_tokens, least=0)
        sampler = Sampler(temperature, top_k, top_p, seed)
        penalties = Penalties(repetition_penalty, presence_penalty, frequency_penalty, self.model.suppressed_ids)
        stop_ids = self.model.stop_ids if stop is None else frozenset(token_ids(stop, self.model.vocab_size))
        if max_tokens:
            self.sequence.next_logits()  # so that an empty context is refused now, not at the first token
        return self._decode(max_tokens, sampler, penalties, stop_ids, constrain)

    def mark(self) -> Mark:
        """A point that `rewind` can return to, any number of times, until a rewind or a reset goes back past it."""
        self._stepper.settle()
        return self.sequence.mark()

    def rewind(self, mark: Mark) -> None:
        """Take back everything since the mark. Pins stay, and the countdown starts afresh."""
        self.sequence.check_mark(mark)
        with uninterrupted():
            self._policy.rewind(mark.length)
            self._stepper.drop_guesses()
            self.sequence.rewind(mark)
            self._stepper.rewind(self)
            self._countdown = None

    def keep_best(self, scores: dict[int, float]) -> None:
        """Reselect by scores that a policy gave earlier. A chunk that has none ranks last."""
        self._stepper.drop_guesses()
        if scores and not (self.sequence.table.all_resident or self._policy.every_pass):
            interval, chunks = self._interval(), range(self.sequence.table.chunks)
            with uninterrupted():
                self.sequence.pager.reselect([scores.get(chunk, np.nan) for chunk in chunks], lookahead=True)
                self._restart_countdown(interval)

    def park(self) -> Parked:
        """Set the text aside on the host, and leave the context empty."""
        self._stepper.settle()
        with uninterrupted():
            parked = self.sequence.park()
            self.reset()
        return parked

    def resume(self, parked: Parked, marks: list[Mark]) -> None:
        """Fill an empty context from `park`, and make these marks of that text valid again."""
        with uninterrupted():
            self.sequence.unpark(parked, marks)
            self.rewind(parked.end)

    def save(self, path: FilePath) -> None:
        """Write a snapshot, from which `load` goes on with the same bits. A failure leaves an older one whole."""
        speculation, proposer_state = self._stepper.state(self)
        tensors = self.sequence.state() | nest("policy", self._policy.state()) | nest("proposer", proposer_state)
        own = {"policy": self._policy.name, "countdown": self._countdown, "notes": self.notes, "gate": self._gate.name}
        details = DEFAULT_DETAILS | own | speculation
        write_snapshot(path, Snapshot(self.model.name, self.model.fingerprint, self.settings, tensors, details))

    @classmethod
    def load(
        cls,
        path: FilePath,
        model: Model,
        policy: object = None,
        drafter: Model | Callable[[], Model] | None = None,
        proposer: object = None,
    ) -> "Context":
        """A new context from a snapshot of this model, made on either device.

        A built-in policy is restored by name. A custom one, a drafter and a proposer must be given again, and
        get their saved state back. If its class differs from the saved one's, it starts with no state.
        """
        with open_snapshot(path, checked_model(model).fingerprint) as snapshot:
            saved, tensors = DEFAULT_DETAILS | snapshot.details, snapshot.tensors
            if policy is None and saved["policy"] not in BUILT_IN:
                raise KVFlashError(
                    f"it was saved with the custom policy {saved['policy']}; give it (policy= or --policy)"
                )
            proposer = saved_proposer(saved["proposer"]) if proposer is None else proposer
            others = {"drafter": drafter, "proposer": proposer, "gate": saved["gate"], "tree": saved["tree"]}
            policy = saved["policy"] if policy is None else policy
            context = cls(model, policy=policy, **asdict(snapshot.settings), **others)
            context._stepper.restore(context, saved, unnest("proposer", tensors))
            context.sequence.restore(tensors)
            if context.policy_name == saved["policy"]:
                context._policy.restore(unnest("policy", tensors))
            if saved["countdown"] is not None:
                context._countdown = whole_number("its countdown", saved["countdown"], least=0)
            context.notes = dict(saved["notes"])
        return context

    def _decode(
        self,
        max_tokens: int,
        sampler: Sampler,
        penalties: Penalties,
        stop_ids: frozenset[int],
        constrain: Constraint | None,
    ) -> Iterator[int]:
        self.stop_reason = None
        self._stepper.begin(max_tokens, sampler, penalties)
        for wanted in range(max_tokens, 0, -1):
            if len(self) == self.settings.max_ctx:
                self.stop_reason = "max_ctx"
                return
            yield (token := self._step(sampler, penalties, constrain, wanted))
            if token in stop_ids:
                self.stop_reason = "stop"
                return
        self.stop_reason = "max_tokens"

    def _step(self, sampler: Sampler, penalties: Penalties, constrain: Constraint | None, wanted: int) -> int:
        """Choose a token, reselect if that is due, and run the token."""
        logits, device = penalties.apply(self.sequence.next_logits(), self.sequence.tokens), self.model.device
        token = sampler.choose(device.upload(constrain(device.download(logits))) if constrain else logits, len(self))
        if self._policy.every_pass:
            if (following := self._follows_attention) and not self._stepper.has_guessed(token):
                self._reselect(upcoming=[])
            with self.sequence.cache.measuring(following):
                self._stepper.run(self, token, room=wanted)
            return token
        if self._countdown == 0:
            self._reselect(upcoming=[])
        with self._counting_down() as countdown:
            self._stepper.run(self, token, room=min(wanted, countdown))
        return token

    def _reselect(self, upcoming: list[int]) -> None:
        """Ask the policy for scores and make the best chunks resident. Skipped or not, the countdown restarts."""
        self._stepper.drop_guesses()
        interval, scores = self._interval(), None
        if self._policy.scoring and not self.sequence.table.all_resident:
            queries = self.sequence.probe(upcoming) if upcoming else self.sequence.latest_queries(self.settings.recent)
            self.model.device.synchronize()  # or the clock would count the probe
            started = time.perf_counter()
            scores = self._policy.scores(Evidence(self.sequence, queries, upcoming))
            self._rescoring_seconds += time.perf_counter() - started
        with uninterrupted():
            if scores is not None:
                self.sequence.pager.reselect(scores.tolist(), lookahead=bool(upcoming))
                self._reselects += 1
            if not self._policy.every_pass:
                self._restart_countdown(interval)

    @property
    def _follows_attention(self) -> bool:
        return self._policy.every_pass and drafts_can_pay(self.sequence)

    @contextmanager
    def _whole_question(self, count: int) -> Iterator[None]:
        """Rewind a half-read question on failure. The policy's scores and state would reveal its unread part."""
        seen = count and self._policy.scoring and not self._policy.every_pass and not self.sequence.table.all_resident
        mark = self.sequence.mark(far=count > self.settings.recent) if seen else None
        try:
            yield
        except BaseException:
            if mark:
                self.rewind(mark)
            raise

    def _restart_countdown(self, interval: int) -> int:
        self._countdown = interval
        self.listener.countdown(interval)
        return interval

    @contextmanager
    def _counting_down(self) -> Iterator[int]:
        """Around one step: yields the tokens left until a reselect, and counts the new token even after a Ctrl-C."""
        countdown, length = self._countdown or self._restart_countdown(self._interval()), len(self)
        try:
            yield countdown
        finally:
            if len(self) > length:
                self._countdown = countdown - 1
                self.listener.generated()

    def _interval(self) -> int:
        return max(self.settings.tau, self._policy.interval(len(self)))
