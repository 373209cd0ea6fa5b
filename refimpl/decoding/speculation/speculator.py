"""One round of speculative decoding: a token that is certain and, when a proposer has them, guesses at what follows."""

from typing import Any

from refimpl.cache.shares import MOST_QUERIES
from refimpl.decoding.gates import Gate
from refimpl.decoding.sampling import Penalties, Sampler
from refimpl.decoding.speculation.ddtree import build_tree
from refimpl.decoding.speculation.proposers.pool_draft import PoolDraft
from refimpl.decoding.speculation.proposers.proposer import CheckedProposer, ContextView
from refimpl.decoding.speculation.token_tree import TokenTree
from refimpl.decoding.speculation.verifier import Verifier
from refimpl.decoding.stepper import Stepper
from refimpl.models.model import Model
from refimpl.paging.settings import Settings
from refimpl.sequence import Sequence
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.tensor_file import Tensors

MOST_NODES = 256


def make_stepper(model: Model, settings: Settings, proposer: object, gate: Gate, tree: int | None) -> Stepper:
    """A new sequence, and its stepper: a `Speculator`, unless `proposer` is None or False."""
    checked = None if proposer is None or proposer is False else CheckedProposer(proposer)
    if tree is not None and whole_number("tree", tree, least=1) > MOST_NODES:
        raise KVFlashError(f"a tree's budget must be at most {MOST_NODES}, not {tree}")
    if tree and not (checked and checked.gives_probabilities):
        raise KVFlashError("a tree needs a proposer that gives probabilities: a smaller model or a DFlash draft model")
    if checked is None:
        return Stepper(Sequence(model, settings))
    return Speculator(Sequence(model, settings, taps=checked.taps), checked, gate, tree)


def saved_proposer(name: str | None) -> object:
    """The proposer for a snapshot that is loaded without one. Only the pool's drafting can be restored by name."""
    if name and name != PoolDraft.__name__:
        raise KVFlashError(f"it was saved with the proposer {name}; give it (proposer=, --speculate)")
    return PoolDraft() if name else False


class Speculator(Stepper):
    """Speculative decoding: each forward pass also verifies a proposer's guesses at the next tokens.

    Guesses are never trusted. The sampler picks every token as it always does, and a right guess only means that the
    token's logits are there already. That is why speculation cannot change the text.
    """

    def __init__(self, sequence: Sequence, proposer: CheckedProposer, gate: Gate, tree: int | None) -> None:
        super().__init__(sequence)
        self.proposer, self.gate, self.tree = proposer, gate, tree and int(tree)
        self._pool = proposer.inner if isinstance(proposer.inner, PoolDraft) else None
        self.verifier = Verifier(sequence, tree_nodes=MOST_QUERIES if self._pool else 1 + (tree or 0))

    def has_guessed(self, token: int) -> bool:
        return self.verifier.node_for(token) is not None

    def run(self, context: ContextView, token: int, room: int) -> None:
        """Add the token: for free if the last pass guessed it, and otherwise in a new round of up to `room` tokens."""
        started = self.gate.clock()
        if guessed := self.verifier.accept(token):
            self.counts["accepted"] += 1
            self._round_tokens += 1
        else:
            self.verifier.drop_guesses()
        self._round_seconds += self.gate.clock() - started  # the caller's time between tokens is not the round's
        if not guessed:
            if self._round_tokens:
                self.gate.after_round(self._round_tokens, self._round_seconds)
            self._start_round(context, token, room)

    def begin(self, max_tokens: int, sampler: Sampler, penalties: Penalties) -> None:
        """Start a call of `generate`. Nothing is kept from the last, so a restored snapshot behaves the same."""
        self.verifier.drop_guesses()
        self.gate.begin(max_tokens)
        if self._pool:
            self._pool.begin(self.sequence, sampler, penalties)
        self._round_tokens = 0

    def settle(self) -> None:
        self.verifier.settle()

    def drop_guesses(self) -> None:
        self.verifier.drop_guesses()

    def rewind(self, context: ContextView) -> None:
        self.proposer.rewind(context)

    def reset(self, context: ContextView) -> None:
        self.verifier.forget()
        self._round_tokens, self._round_seconds = 0, 0.0
        self.counts = {"rounds": 0, "guesses": 0, "accepted": 0}
        self.proposer.reset(context)

    def state(self, context: ContextView) -> tuple[dict[str, Any], Tensors]:
        """What a snapshot keeps of speculation. A gate's timings are left out, as they belong to one machine."""
        self.verifier.settle()
        details = {"proposer": self.proposer.name, "tree": self.tree, "taps": self.proposer.taps}
        return details, self.proposer.state(context)

    def restore(self, context: ContextView, saved: dict[str, Any], tensors: Tensors) -> None:
        taps = self.proposer.taps
        if taps.layers and saved.get("taps") != [list(taps.layers), *taps[1:]]:
            raise KVFlashError("it lacks the features that this DFlash proposer reads; use the one it was saved with")
        if self.proposer.name == saved["proposer"]:
            self.proposer.restore(context, tensors)

    def _start_round(self, context: ContextView, token: int, room: int) -> None:
        sequence, settings, clock = self.sequence, context.settings, self.gate.clock
        room = min(room, settings.max_ctx - len(context))
        if not self._pool:  # a chain writes to its own slots, so it must not open a chunk and evict for a wrong guess
            room = min(room, settings.chunk - len(context) % settings.chunk)
        started, tree, self._round_tokens = clock(), TokenTree.chain([token]), 0
        if room > 1 and self.gate.is_open(sequence.next_logits()):
            tree = self._guess(context, token, min(room - 1, self.proposer.max_guesses))
        guessed = clock()
        if len(tree.tokens) == 1:
            sequence.run([token])
            sequence.device.synchronize()  # the gate's clock must see the work done
            self.gate.after_plain_step(clock() - guessed, guessed - started)
        else:
            self.verifier.verify(tree)
            sequence.device.synchronize()
            self.counts["rounds"] += 1
            self.counts["guesses"] += len(tree.tokens) - 1
            self._round_tokens, self._round_seconds = 1, clock() - started

    def _guess(self, context: ContextView, root: int, depth: int) -> TokenTree:
        if self._pool:
            return self._pool.propose_tree(context, root, depth)
        if self.tree:
            return build_tree(root, self.proposer.probabilities(context, root, min(depth, self.tree)), self.tree)
        return TokenTree.chain([root, *self.proposer.propose(context, root, depth)])
