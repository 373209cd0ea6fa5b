"""What a context should do, worked out without its pager, its caches or its attention op."""

import math

import numpy as np
from scripts import Arbitrary, Detour, Feed, Generate, Pin, Unpin
from tiny_checkpoints import FIXTURES

from refimpl import ops
from refimpl.cache_spec import Shared, Sliding
from refimpl.ops.formats.kv import FORMATS

GOLDEN_TQ3 = dict(np.load(FIXTURES / "tq3" / "golden.npz"))  # from the original engine


class Rules:
    """The paging rules, one token at a time, on sets. `seen[p]` is the chunks that position p may read."""

    def __init__(self, pool, chunk, sinks, tail, tau, scoring, **_):
        self.blocks, self.chunk, self.sinks, self.tail = pool // chunk, chunk, sinks, tail
        self.tau = self.countdown = tau
        self.scoring, self.resident, self.pinned, self.scores, self.seen = scoring, set(), set(), {}, []

    def play(self, script):
        for step in script:
            match step:
                case Feed():
                    asked = 256 if step.lookahead is True else int(step.lookahead)
                    window = min(asked, 256, self.tail * self.chunk, step.count)
                    for left in range(step.count, 0, -1):
                        if left == window:
                            self.reselect()
                        elif 32 <= left < window and (left - 32) % self.chunk == 0:
                            self.apply_again()
                        self.write()
                case Detour():
                    self.countdown = self.tau
                case Generate():
                    for _ in range(step.count):
                        if self.countdown == 0:
                            self.reselect()
                        self.write()
                        self.countdown -= 1
                case Pin():
                    self.pin(*step)
                case Unpin():
                    self.pinned -= {position // self.chunk for position in range(*step)}
        return self

    def written(self):
        return set(range(math.ceil(len(self.seen) / self.chunk)))

    def protected(self):
        newest = max(self.written(), default=0)
        return {c for c in self.written() if c < self.sinks or c >= newest - self.tail or c in self.pinned}

    def leaving_order(self, chunks):
        unscorable = sorted(c for c in chunks if c in self.scores and math.isnan(self.scores[c]))
        scored = sorted(c for c in chunks if c in self.scores and c not in unscorable)
        return unscorable + sorted(scored, key=self.scores.get) + sorted(c for c in chunks if c not in self.scores)

    def admit(self, chunk):
        if chunk not in self.resident and len(self.resident) == self.blocks:
            self.resident.remove(self.leaving_order(self.resident - self.protected())[0])
        self.resident.add(chunk)

    def write(self):
        self.seen.append(None)
        self.admit(max(self.written()))
        self.seen[-1] = set(self.resident)

    def reselect(self):
        self.countdown = self.tau
        if self.scoring and self.resident != self.written():
            self.keep_best(self.scores_now())

    def apply_again(self):
        """In a long question. Chunks that have left the tail since the reselect rank last."""
        if self.scores:
            self.countdown = self.tau
            self.keep_best([self.scores.get(chunk, math.nan) for chunk in range(len(self.written()))])

    def keep_best(self, scores):
        self.scores = {c: scores[c] for c in self.written() - self.protected()}
        room = self.blocks - len(self.protected())
        self.resident = self.protected() | set(self.leaving_order(self.scores)[-room:])

    def scores_now(self):
        return Arbitrary.at(len(self.seen), len(self.written()))

    def pin(self, start, stop):
        pinned = self.pinned | {position // self.chunk for position in range(start, stop)}
        if self.sinks + self.tail + 2 + len(pinned) <= self.blocks:
            self.pinned = pinned
            for chunk in sorted(pinned & self.written()):
                self.admit(chunk)

    def mask(self):
        """bool [T, T]."""
        chunk_of = np.arange(len(self.seen)) // self.chunk
        return np.array([np.isin(chunk_of, list(seen)) for seen in self.seen])


def as_stored(x, kv, keys):
    """What a format leaves of keys or values [..., D], in the model's own basis."""
    stored = FORMATS[kv]
    if kv == "tq3_0":
        before, after = (GOLDEN_TQ3[name] for name in ("signs1", "signs2"))
        return (before * ops.hadamard(after * stored.decode(*stored.encode(x)).reshape(-1, 128))).reshape(x.shape)
    turn = ops.hadamard if keys and kv in ("q8_0", "q4_0") else np.asarray
    return turn(stored.decode(*stored.encode(turn(x))))


class DenseCache:
    """The whole text in one batch: textbook attention in float64, with a mask on the full-attention layers."""

    def __init__(self, layout, mask, kv):
        self.layout, self.mask, self.kv, self.kept = layout, mask, kv, {}
        self.positions = np.arange(len(mask), dtype=np.int32)

    def store(self, layer, k, v):
        kv = "f16" if isinstance(self.layout[layer], Sliding) and self.kv != "f32" else self.kv
        k, v = as_stored(k, kv, keys=True), as_stored(v, kv, keys=False)
        self.kept[layer] = k.astype(float), v.astype(float)

    def attend(self, layer, q):
        layer = self.layout[layer].source if isinstance(self.layout[layer], Shared) else layer
        memory, (k, v) = self.layout[layer], self.kept[layer]
        distance = self.positions[:, None] - self.positions
        allowed = (distance >= 0) & (distance < memory.window if isinstance(memory, Sliding) else self.mask)
        out = np.empty_like(q)
        for head in range(q.shape[1]):
            kv_head = head * k.shape[1] // q.shape[1]
            scores = np.where(allowed, q[:, head] @ k[:, kv_head].T * memory.heads.scale, -np.inf)
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[:, head] = weights @ v[:, kv_head] / weights.sum(axis=1, keepdims=True)
        return out

    def causal_conv(self, layer, x, weight):
        history = np.zeros((weight.shape[1] - 1, x.shape[1]), np.float32)
        return ops.causal_conv(x, weight, history, history.copy())

    def delta_rule(self, layer, q, k, v, *gates):
        state = np.zeros((v.shape[1], k.shape[2], v.shape[2]), np.float32)
        return ops.delta_rule(q, k, v, *gates, state, state.copy())

    def leave_layer(self, layer, hidden):
        pass


def dense_logits(model, tokens, mask, kv="f32"):
    """[T, V], from a model on the CPU."""
    return model.logits(model.forward(np.array(tokens, np.int32), DenseCache(model.layout, mask, kv)))
