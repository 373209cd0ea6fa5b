"""The arguments that an op and its CUDA twin share."""

from typing import Any, Literal, NamedTuple, TypeAlias

Array: TypeAlias = Any  # an array on the model's device: NumPy's on the CPU, CuPy's on a GPU
Activation: TypeAlias = Literal["silu", "gelu", "sigmoid", "softplus"]
Rotation: TypeAlias = Literal["hadamard", "randomised"] | None


class Rows(NamedTuple):
    """One layer's stored keys, or its stored values. Slot `s` is row `s % C` of block `s // C`.

    Blocks may lie far apart in memory, but each block's [G, C, ...] is contiguous.
    """

    format: str  # "f32", "f16", "q8_0", "q4_0" or "tq3_0"
    codes: Array  # [B, G, C, D] of float32, float16 or int8; of uint8, D / 2 in q4_0 and 3 * D / 8 in tq3_0
    scales: Array  # float16 [B, G, C, D / 32]; the last axis is empty in f32 and f16

    def of_heads(self, heads: slice) -> "Rows":
        return Rows(self.format, self.codes[:, heads], self.scales[:, heads])

    def of_blocks(self, blocks: slice) -> "Rows":
        return Rows(self.format, self.codes[blocks], self.scales[blocks])


class BlockTable(NamedTuple):
    """The page table as attention reads it: the chunks to attend to, in text order, and the block of each.

    A table may be longer than its list of chunks, so that a CUDA graph can keep one buffer:
    the unused entries come last and hold -1.

    In a batch that is wider than a chunk, a chunk can be evicted between two queries. `until` then hides it from
    the later ones. `tree_attend` ignores it, as a tree of guesses never crosses into a new chunk.
    """

    blocks: Array  # int32 [N], the block that holds each chunk
    starts: Array  # int32 [N], each chunk's first position, rising
    until: Array | None = None  # int32 [N], the position of the first query that no longer sees each chunk


class Defaults(NamedTuple):
    """The settings that suit a kind of device."""

    kv: str
    batch_positions: int

    def batch(self, chunk: int) -> int:
        """The default batch size, in chunks of this size."""
        return max(self.batch_positions // chunk, 1)


CPU_DEFAULTS = Defaults("f32", batch_positions=1)
GPU_DEFAULTS = Defaults("f16", batch_positions=1024)  # with fewer, the tensor cores wait for weights and launches


class Attended(NamedTuple):
    """The state of an online softmax: attention over some of the keys, ready to be joined with the rest."""

    mixed: Array  # [T, H, D]: attention's output over these keys alone
    log_mass: Array  # [T, H]: the log of the softmax's denominator (log-sum-exp); -inf before any key
