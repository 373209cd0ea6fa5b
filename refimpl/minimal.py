"""KVFlash in one file: a KV cache of fixed size that still gives the full cache's answer.

Attention needs the key and value of every earlier token, so a KV cache grows with the text. Here the text is cut
into *chunks*, and the device has a *pool* with room for only a few, one in each *block*. The others wait on the host.

    the text's chunks     0     1     2     3     4     5     6
                        sink                          tail  newest      these three never leave
                          |           |                 |     |
    the page table        0->0        2->3              5->1  6->2      chunk -> block, as in PagedAttention

    the pool           [ chunk 0 | chunk 5 | chunk 6 | chunk 2 ]        on the GPU: fixed size, any order
                                          page out |   ^ page in        plain copies, so no bit changes
                                                   v   |
    the host store     { chunk 1,  chunk 2,  chunk 3,  chunk 4 }        in RAM: grows with the text

There are two ways to attend once chunks have left:

- **Exact.** Read the absent chunks too, one at a time, and join the partial softmaxes. The answer is the full cache's.
- **With a policy.** Read the pool alone, and now and then *reselect*: score every chunk, and page in the best.
  A step then costs the same at any length, but what the scores miss is out of sight.

Shapes use T tokens, H query heads, G KV heads, head size D, L layers and C positions in a chunk.
Run `python -m refimpl.minimal` to see it answer with SmolLM2. The last lines say where the real engine goes further.
"""

import numpy as np

from refimpl.models.load import load_model
from refimpl.models.model import Model

Partial = tuple[np.ndarray, np.ndarray]  # attention over some keys: its answer [H, D], and its log-sum-exp [H, 1]


class MinimalContext:
    """One text, read by a Llama a token at a time. The model calls `store` and `attend`, and knows nothing else."""

    def __init__(
        self, model: Model, blocks: int, chunk_size: int = 64, sinks: int = 1, tail: int = 4, exact: bool = True
    ) -> None:
        assert blocks >= sinks + tail + 2, "the protected chunks need a block each, and one more must be able to leave"
        self.model, self.heads, layers = model, model.layers[0].mixer.heads, len(model.layers)
        self.chunk_size, self.sinks, self.tail, self.exact = chunk_size, sinks, tail, exact
        # A block holds one chunk's keys and values for every layer: [2, L, C, G, D]. This array never grows.
        self.pool = np.zeros((blocks, 2, layers, chunk_size, self.heads.kv_heads, self.heads.size), np.float32)
        self.block_of: dict[int, int] = {}  # the page table: each resident chunk's block
        self.host: dict[int, np.ndarray] = {}  # a copy of each chunk that has ever left
        self.scores: dict[int, float] = {}  # from the last reselect
        self.queries = np.zeros((layers, self.heads.query_heads, self.heads.size), np.float32)  # the last token's
        self.tokens: list[int] = []

    # 1. Who stays, and who leaves

    def chunks(self) -> range:
        return range(-(-len(self.tokens) // self.chunk_size))

    def is_protected(self, chunk: int) -> bool:
        """Models park spare attention on the first tokens (*attention sinks*), and always need the latest ones."""
        return chunk < self.sinks or chunk >= self.chunks()[-1] - self.tail

    def worth(self, chunk: int) -> tuple[float, int]:
        """The least leaves first. A chunk with no score yet is safest, and on a tie the older goes."""
        return self.scores.get(chunk, np.inf), chunk

    def free_block(self) -> int:
        """A block that no chunk is in. If the pool is full, one chunk is evicted for it."""
        if len(self.block_of) == len(self.pool):
            self.page_out(min((chunk for chunk in self.block_of if not self.is_protected(chunk)), key=self.worth))
        return min(set(range(len(self.pool))) - set(self.block_of.values()))

    # 2. Paging. Keys are stored after RoPE, so they carry their position with them and fit any block.

    def page_out(self, chunk: int) -> None:
        self.host[chunk] = self.pool[self.block_of.pop(chunk)].copy()

    def page_in(self, chunk: int) -> None:
        block = self.block_of[chunk] = self.free_block()
        self.pool[block] = self.host[chunk]

    def rows_of(self, chunk: int) -> np.ndarray:
        """A chunk's keys and values, wherever it is: [2, L, C, G, D]."""
        return self.pool[self.block_of[chunk]] if chunk in self.block_of else self.host[chunk]

    # 3. What each attention layer calls

    def store(self, layer: int, k: np.ndarray, v: np.ndarray) -> None:
        """Keep the new token's key and value, each [1, G, D]."""
        chunk, row = divmod(len(self.tokens) - 1, self.chunk_size)
        self.pool[self.block_of[chunk], :, layer, row] = k[0], v[0]

    def attend(self, layer: int, q: np.ndarray) -> np.ndarray:
        """The new token's query [1, H, D] reads the text -> [1, H, D].

        Chunks are taken in the text's order, never the pool's. Floating-point sums depend on their order, so this is
        why it makes no difference, not even to the last bit, which block a chunk is in.
        """
        self.queries[layer] = q[0]
        first, *others = self.chunks() if self.exact else sorted(self.block_of)
        so_far = self.attend_to_chunk(layer, q[0], first)
        for chunk in others:  # on a GPU, an absent chunk would now be streamed through a small buffer
            so_far = join(so_far, self.attend_to_chunk(layer, q[0], chunk))
        return so_far[0][None]

    def attend_to_chunk(self, layer: int, q: np.ndarray, chunk: int) -> Partial:
        """Ordinary attention of q [H, D], as if this chunk were the whole text."""
        # The mask goes by position. A block's later rows still hold whichever chunk was there before.
        visible = chunk * self.chunk_size + np.arange(self.chunk_size) < len(self.tokens)
        group = self.heads.query_heads // self.heads.kv_heads  # GQA: this many query heads share a KV head
        k, v = self.rows_of(chunk)[:, layer, visible].repeat(group, axis=2)  # each [visible rows, H, D]
        logits = np.einsum("hd,shd->hs", q, k) * np.float32(self.heads.scale)
        log_sum = np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return np.einsum("hs,shd->hd", np.exp(logits - log_sum), v), log_sum

    def leave_layer(self, layer: int, hidden: np.ndarray) -> None:
        """The model shows each layer's output here, for tools that want it."""

    # 4. A policy: `qk`, the simplest that recalls

    def score(self, chunk: int) -> float:
        """Does the last query point the way of the chunk's mean key? Each layer's best head counts."""
        mean_keys = self.rows_of(chunk)[0].mean(axis=1)  # [L, G, D]
        queries = self.queries.reshape(*mean_keys.shape[:2], -1, self.heads.size)  # [L, G, H / G, D]
        cosines = np.einsum("lgqd,lgd->lgq", unit(queries), unit(mean_keys))
        return float(cosines.max(axis=(1, 2)).mean())

    def reselect(self) -> None:
        """Keep the protected chunks, and fill the other blocks with the best of the rest, resident or not."""
        if self.exact or len(self.block_of) == len(self.chunks()):
            return  # every chunk is read anyway
        self.scores = {chunk: self.score(chunk) for chunk in self.chunks() if not self.is_protected(chunk)}
        places = len(self.pool) - (len(self.chunks()) - len(self.scores))
        best = set(sorted(self.scores, key=self.worth, reverse=True)[:places])
        for chunk in (self.block_of.keys() & self.scores.keys()) - best:
            self.page_out(chunk)
        for chunk in best - self.block_of.keys():
            self.page_in(chunk)

    # 5. The loop

    def feed(self, ids: list[int]) -> None:
        """Read tokens. `self.logits` [V] are then the model's scores for the next."""
        for token in ids:
            chunk, row = divmod(len(self.tokens), self.chunk_size)
            self.tokens.append(token)
            if row == 0:  # the token opens a chunk, which needs a block
                self.block_of[chunk] = self.free_block()
            self.positions = np.array([len(self.tokens) - 1], np.int32)  # the model reads this, for RoPE
            hidden = self.model.forward(np.array([token], np.int32), self)  # type: ignore[arg-type]
            self.logits = self.model.logits(hidden)[0]

    def ask(self, question: list[int]) -> None:
        """A *lookahead*: recall what a question needs before reading it, or it would be read without its answer.

        So read it once on a throwaway copy, only for its query; reselect by that; and then read it for real.
        """
        trial = MinimalContext(self.model, len(self.pool), self.chunk_size, self.sinks, self.tail, self.exact)
        trial.pool, trial.tokens, trial.scores = self.pool.copy(), self.tokens.copy(), self.scores
        trial.block_of, trial.host = self.block_of.copy(), self.host.copy()
        trial.feed(question)
        self.queries = trial.queries
        self.reselect()
        self.feed(question)

    def generate(self, count: int, tau: int = 64) -> list[int]:
        """Greedy decoding, with a reselect after every `tau` tokens, as the answer's needs change."""
        for written in range(count):
            token = int(self.logits.argmax())
            if written and written % tau == 0:
                self.reselect()
            self.feed([token])
        return self.tokens[len(self.tokens) - count :]


def join(one: Partial, other: Partial) -> Partial:
    """Attention over two sets of keys, from attention over each. This is FlashAttention's *online softmax*.

    A softmax divides by the sum of exp(logit) over all keys. Each side divided by its own sum instead, so it is
    weighted by its share of the total. Nothing is approximated, and only one chunk need be on the device at a time.
    """
    (answer, log_sum), (other_answer, other_log_sum) = one, other
    total = np.logaddexp(log_sum, other_log_sum)
    return np.exp(log_sum - total) * answer + np.exp(other_log_sum - total) * other_answer, total


def unit(x: np.ndarray) -> np.ndarray:
    """[..., D], scaled to length 1."""
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


if __name__ == "__main__":
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert model.tokenizer
    text = "My cat is called Biscuit. " + "It rained all day, and nobody came to the door. " * 12
    for exact in (True, False):
        context = MinimalContext(model, blocks=5, chunk_size=8, tail=2, exact=exact)  # room for 40 of 150 tokens
        context.feed(model.tokenizer.encode("A diary, found in an attic long ago. " + text))
        context.ask(model.tokenizer.encode("My cat is called"))
        print(f"exact={exact}:", repr(model.tokenizer.decode(context.generate(3))), "from", sorted(context.block_of))

# What this file leaves out, and where it is under refimpl/:
#   the same loop with batches, sampling and input checks     context.py, sequence.py, decoding/sampling.py
#   the page table with pins and rewinds; copies that overlap  paging/page_table.py, paging/pager.py
#   streaming through a double buffer; drafting to hide it     paging/streaming.py, decoding/speculation/
#   quantised KV; sliding windows and recurrent state          ops/formats/kv.py; cache/ring.py, cache/recurrent.py
#   `scan`, a policy that finds far more than `qk`; snapshots  policies/scan.py; cache/snapshot.py
