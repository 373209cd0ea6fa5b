"""The one loop that joins a model, its caches and a policy. This is the place to start reading."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from refimpl.decoding.sampling import Sampler
from refimpl.decoding.speculator import Speculator
from refimpl.errors import KVFlashError, token_ids, whole_number
from refimpl.interrupts import uninterrupted
from refimpl.models.model import Model, checked_model
from refimpl.ops.types import Array
from refimpl.paging.snapshot import FilePath, Snapshot, open_snapshot, write_snapshot
from refimpl.paging.tensor_file import nest, unnest
from refimpl.policies.policy import Evidence
from refimpl.policies.registry import BUILT_IN, make_policy
from refimpl.sequence import Mark, Sequence, settings_for

# For a snapshot that says no more than its sequence does, as a prefix cache's entries do.
DEFAULT_DETAILS: dict[str, Any] = {
    "policy": "scan", "countdown": None, "notes": {}, "proposer": None, "gate": "ema", "tree": None
}  # fmt: skip


@dataclass(frozen=True)
class Stats:
    """Bytes as they are now; counts and seconds since the context was made, loaded or reset."""

    pool_bytes: int  # K and V, allocated on the device
    resident_bytes: int  # the part of that which holds chunks
    host_bytes: int
    page_outs: int
    page_ins: int
    reselects: int  # those that were not skipped
    rescoring_seconds: float
    rounds: int  # passes of the target that verified guesses
    guesses: int  # in a tree, its nodes less the root
    accepted: int

    @property
    def tokens_per_round(self) -> float | None:
        """Each round also adds the token that its guesses followed."""
        return 1 + self.accepted / self.rounds if self.rounds else None

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.guesses if self.guesses else None


class Context:
    """One text, read and continued by a model whose KV cache lives in a pool of fixed size.

    pool            slots on the device, a multiple of `chunk`; None is the full cache
    policy          "lru", "qk", "drafter", "scan", or an object like `Policy`
    kv              "f32", "f16", "q8_0" or "q4_0"; None is the device's default
    chunk           the positions that are paged together
    sinks, tail     how many chunks stay resident at the start of the text, and before the one being written
    tau             the fewest generated tokens between two reselects
    max_ctx         the longest text; None is the model's own limit
    placement_seed  shuffles the order in which blocks are handed out, which changes no result
    drafter         for the "drafter" policy: a model, or a function that loads one when it is first needed
    proposer        guesses tokens, to be verified in one pass: from `load_proposer`, or any object with `propose`
    gate            what stops speculation that does not pay: "ema", "entropy" or None
    tree            verify a tree of this many guesses, not a chain
    batch           how many chunks prefill runs at once; None is 1 on the CPU, and 1,024 positions' worth on a GPU
    """

    def __init__(
        self,
        model: Model,
        pool: int | None = 768,
        policy: object = "scan",
        kv: str | None = None,
        chunk: int = 64,
        sinks: int = 1,
        tail: int = 4,
        tau: int = 64,
        max_ctx: int | None = None,
        placement_seed: int | None = None,
        drafter: Model | Callable[[], Model] | None = None,
        proposer: object = None,
        gate: object = "ema",
        tree: int | None = None,
        batch: int | None = None,
    ) -> None:
        self.model = model
        self.settings = settings_for(
            model, pool, kv, max_ctx, batch, chunk=chunk, sinks=sinks, tail=tail, tau=tau, placement_seed=placement_seed
        )
        self._policy = make_policy(policy, drafter)
        self._speculator = Speculator(proposer, gate, tree)
        self.sequence = Sequence(model, self.settings, taps=self._speculator.taps, tree_nodes=1 + (tree or 0))
        self.reset()

    def reset(self) -> None:
        """Forget the text and its pins. The memory stays allocated."""
        with uninterrupted():
            self._policy.reset()
            self.sequence.reset()
            self._speculator.reset(self)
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
        """Of the chunks that competed in the last reselect."""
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
            rounds=self._speculator.rounds,
            guesses=self._speculator.guesses,
            accepted=self._speculator.accepted,
        )

    def pin(self, start: int, stop: int) -> None:
        """Keep positions start to stop - 1 resident: recalled now if absent, held once written if not yet."""
        start = whole_number("a pin's start", start, least=0)
        stop = whole_number("a pin's stop", stop, least=start + 1)
        if stop > self.settings.max_ctx:
            raise KVFlashError(f"cannot pin up to {stop:,}: max_ctx is {self.settings.max_ctx:,}")
        self.sequence.drop_guesses()  # they were verified without the chunks that this may recall
        self.sequence.pager.pin(start, stop)

    def feed(
        self,
        ids: Iterable[int],
        lookahead: bool = False,
        all_logits: bool = False,
        *,
        progress: Callable[[int], object] | None = None,
    ) -> np.ndarray:
        """Read tokens, and return the logits after the last [V], or with `all_logits` after each [len(ids), V].

        Use `lookahead` when the ids end in a question: what it asks about is recalled before it is read.
        `progress` is called with the context's length after each batch.
        """
        ids = token_ids(ids, self.model.vocab_size)
        if not ids:
            raise KVFlashError("the prompt is empty; give at least one token")
        self.sequence.check_room(len(self) + len(ids))

        rows: list[np.ndarray] = []

        def prefill(part: list[int]) -> None:
            for length in self.sequence.feed(part, rows if all_logits else None):
                if progress:
                    progress(length)

        if lookahead:
            window = self.settings.lookahead
            prefill(ids[:-window])
            self._reselect(upcoming=ids[-window:])
            prefill(ids[-window:])
        else:
            prefill(ids)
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
    ) -> Iterator[int]:
        """Continue the text. A token is in the context by the time that it is yielded, a stop token too.

        `stop` is the ids that end the answer: None is the model's own, and [] is none.
        """
        max_tokens = whole_number("max_tokens", max_tokens, least=0)
        sampler = Sampler(temperature, top_k, top_p, seed)
        stop_ids = self.model.stop_ids if stop is None else frozenset(token_ids(stop, self.model.vocab_size))
        if max_tokens:
            self.sequence.next_logits()  # so that an empty context is refused now, not at the first token
        return self._decode(max_tokens, sampler, stop_ids)

    def rewind(self, mark: Mark) -> None:
        """Take back everything since `sequence.mark()`. Pins stay, and the countdown starts afresh."""
        with uninterrupted():
            self._policy.rewind(mark.length)
            self.sequence.rewind(mark)
            self._countdown = None

    def save(self, path: FilePath) -> None:
        """Write a snapshot, from which `load` goes on with the same bits. A failure leaves an older one whole."""
        speculation, proposer_state = self._speculator.state(self)
        tensors = self.sequence.state() | nest("policy", self._policy.state()) | nest("proposer", proposer_state)
        details = {"policy": self._policy.name, "countdown": self._countdown, "notes": self.notes, **speculation}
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
        get their saved state back. One of another class than the saved one takes over with no state.
        """
        with open_snapshot(path, checked_model(model).fingerprint) as snapshot:
            saved, tensors = DEFAULT_DETAILS | snapshot.details, snapshot.tensors
            if policy is None and saved["policy"] not in BUILT_IN:
                raise KVFlashError(
                    f"it was saved with the custom policy {saved['policy']}; give it (policy= or --policy)"
                )
            if proposer is None and saved["proposer"]:
                raise KVFlashError(
                    f"it was saved with the proposer {saved['proposer']}; give it (proposer=, --speculate)"
                )
            others = {"drafter": drafter, "proposer": proposer, "gate": saved["gate"], "tree": saved["tree"]}
            policy = saved["policy"] if policy is None else policy
            context = cls(model, policy=policy, **asdict(snapshot.settings), **others)
            context._speculator.restore(context, saved, unnest("proposer", tensors))
            context.sequence.restore(tensors)
            if context.policy_name == saved["policy"]:
                context._policy.restore(unnest("policy", tensors))
            if saved["countdown"] is not None:
                context._countdown = whole_number("its countdown", saved["countdown"], least=0)
            context.notes = dict(saved["notes"])
        return context

    def _decode(self, max_tokens: int, sampler: Sampler, stop_ids: frozenset[int]) -> Iterator[int]:
        self.stop_reason = None
        self._speculator.begin(self, max_tokens)
        chunk, max_ctx = self.settings.chunk, self.settings.max_ctx
        for wanted in range(max_tokens, 0, -1):
            length = len(self)
            if length == max_ctx:
                self.stop_reason = "max_ctx"
                return
            token = sampler.choose(self.sequence.next_logits(), position=length)
            if self._countdown is None:
                self._restart_countdown(self._interval())
            countdown = self._countdown or self._interval()
            try:
                if not self._speculator.accept(self, token):
                    if self._countdown == 0:
                        self._reselect(upcoming=[])
                    # Guesses stop short of the next chunk and the next reselect, so they cannot change residency.
                    room = min(chunk - length % chunk, countdown, wanted, max_ctx - length)
                    self._speculator.run(self, token, room)
            finally:  # even after a Ctrl-C, the token counts if it is in
                if len(self) > length:
                    self._countdown = countdown - 1
                    self.sequence.pager.listener.generated()
            yield token
            if token in stop_ids:
                self.stop_reason = "stop"
                return
        self.stop_reason = "max_tokens"

    def _reselect(self, upcoming: list[int]) -> None:
        """Ask the policy for scores and make the best chunks resident. Skipped or not, the countdown restarts."""
        interval = self._interval()
        scores = None
        if self._policy.scoring and not self.sequence.table.all_resident:
            queries = self._probe(upcoming) if upcoming else self.sequence.latest_queries(self.settings.lookahead)
            self.model.device.synchronize()  # or the clock would count the probe
            started = time.perf_counter()
            scores = self._policy.scores(Evidence(self.sequence, queries, upcoming))
            self._rescoring_seconds += time.perf_counter() - started
        with uninterrupted():
            if scores is not None:
                self.sequence.pager.reselect(scores.tolist(), lookahead=bool(upcoming))
                self._reselects += 1
            self._restart_countdown(interval)

    def _restart_countdown(self, interval: int) -> None:
        self._countdown = interval
        self.sequence.pager.listener.countdown(interval)

    def _probe(self, ids: list[int]) -> Array:
        """Run the ids for their queries alone, and take everything else back -> [L, len(ids), H, D]."""
        with self.sequence.tentatively():
            for _ in self.sequence.feed(ids):
                pass
            return self.sequence.latest_queries(len(ids))

    def _interval(self) -> int:
        return max(self.settings.tau, self._policy.interval(len(self)))
