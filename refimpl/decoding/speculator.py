"""One pass of the target: a token that is certain and, when a proposer has them, guesses at what follows."""

from typing import TYPE_CHECKING, Any

from refimpl.decoding.ddtree import build_tree
from refimpl.decoding.gates import make_gate
from refimpl.decoding.proposers.proposer import CheckedProposer
from refimpl.errors import KVFlashError, whole_number
from refimpl.paging.recent import NO_TAPS
from refimpl.paging.tensor_file import Tensors
from refimpl.token_tree import TokenTree

if TYPE_CHECKING:
    from refimpl.context import Context

MOST_NODES = 256


class Speculator:
    """Guesses are never trusted. The sampler picks every token as it always does, and a right guess only means
    that the token's logits are there already. That is why speculation cannot change the text.
    """

    def __init__(self, proposer: object, gate: object, tree: int | None) -> None:
        self.proposer = None if proposer is None else CheckedProposer(proposer)
        self.taps = (self.proposer and self.proposer.taps) or NO_TAPS
        self.gate = make_gate(gate)
        self.tree = None if tree is None else whole_number("tree", tree, least=1)
        if self.tree and self.tree > MOST_NODES:
            raise KVFlashError(f"a tree's budget must be at most {MOST_NODES}, not {self.tree}")
        if self.tree and not (self.proposer and self.proposer.gives_probabilities):
            raise KVFlashError("a tree needs a proposer that gives probabilities: a smaller model or a DFlash drafter")

    def reset(self, context: "Context") -> None:
        self._round_tokens, self._round_seconds = 0, 0.0
        self.rounds = self.guesses = self.accepted = 0
        if self.proposer:
            self.proposer.reset(context)

    def state(self, context: "Context") -> tuple[dict[str, Any], Tensors]:
        """For a snapshot. A gate's timings are left out, as they belong to one machine."""
        name, tensors = (self.proposer.name, self.proposer.state(context)) if self.proposer else (None, {})
        return {"proposer": name, "gate": self.gate.name, "tree": self.tree, "taps": self.taps}, tensors

    def restore(self, context: "Context", saved: dict[str, Any], tensors: Tensors) -> None:
        if self.taps.layers and saved.get("taps") != [list(self.taps.layers), *self.taps[1:]]:
            raise KVFlashError("it lacks the features that this DFlash proposer reads; use the one it was saved with")
        if self.proposer and self.proposer.name == saved["proposer"]:
            self.proposer.restore(context, tensors)

    def begin(self, context: "Context", max_tokens: int) -> None:
        """A request starts afresh, as it would after a snapshot: nothing left over from the last one is used."""
        context.sequence.drop_guesses()
        self.gate.begin(max_tokens)
        self._round_tokens = 0

    def accept(self, context: "Context", token: int) -> bool:
        """Add the token if the last pass guessed it. If not, that round is over."""
        started = self.gate.clock()
        guessed = context.sequence.accept(token)
        self._round_seconds += self.gate.clock() - started  # the caller's time between tokens is not the round's
        if guessed:
            self.accepted += 1
            self._round_tokens += 1
        elif self._round_tokens:
            self.gate.after_round(self._round_tokens, self._round_seconds)
            self._round_tokens = 0
        return guessed

    def run(self, context: "Context", token: int, room: int) -> None:
        """Add the token, and verify guesses at up to `room - 1` more in the same pass."""
        sequence, clock = context.sequence, self.gate.clock
        if self.proposer is None:  # with nothing to time, the host can go on while the device works
            sequence.run([token])
            return
        started, tree = clock(), TokenTree.chain([token])
        if room > 1 and self.gate.is_open(sequence.next_logits()):
            tree = self._guess(self.proposer, context, token, min(room - 1, self.proposer.max_guesses))
        guessed = clock()
        if len(tree.tokens) == 1:
            sequence.run([token])
            sequence.device.synchronize()  # the gate's clock must see the work done
            self.gate.after_plain_step(clock() - guessed, guessed - started)
        else:
            sequence.verify(tree)
            sequence.device.synchronize()
            self.rounds += 1
            self.guesses += len(tree.tokens) - 1
            self._round_tokens, self._round_seconds = 1, clock() - started

    def _guess(self, proposer: CheckedProposer, context: "Context", seed: int, depth: int) -> TokenTree:
        if self.tree:
            return build_tree(seed, proposer.probabilities(context, seed, min(depth, self.tree)), self.tree)
        return TokenTree.chain([seed, *proposer.propose(context, seed, depth)])
