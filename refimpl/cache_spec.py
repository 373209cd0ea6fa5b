"""What a model tells its cache: for each layer, what that layer remembers. Plain numbers, no arrays.

This is all that `models` and `cache` know of each other.
"""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from refimpl.ops.types import Array


@dataclass(frozen=True)
class Heads:
    """The geometry of an attention layer."""

    query_heads: int
    kv_heads: int
    size: int
    scale: float  # multiplies the scores


@dataclass(frozen=True)
class Paged:
    """Full attention. Its keys and values grow with the text, so they live in the pool."""

    heads: Heads
    frequencies: tuple[float, ...]  # this layer's RoPE's, so that a policy can turn a key to another position


@dataclass(frozen=True)
class Sliding:
    """Attention to the last `window` positions, its own among them. They live in a ring."""

    heads: Heads
    window: int


@dataclass(frozen=True)
class Shared:
    """Attention to the keys and values of the earlier layer `source`. It stores nothing."""

    source: int


@dataclass(frozen=True)
class Recurrent:
    """Gated DeltaNet: a state of fixed size."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int  # the tokens that the convolution covers

    @property
    def channels(self) -> int:
        """What the convolution runs over: all q, all k, all v."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


LayerMemory: TypeAlias = Paged | Sliding | Shared | Recurrent


class Cache(Protocol):
    """All that a forward pass may ask of a cache, for one batch of T tokens."""

    positions: Array  # int32 [T]

    def store(self, layer: int, k: Array, v: Array) -> None:
        """Keep a Paged or Sliding layer's new keys (after RoPE) and values, each [T, G, D]."""

    def attend(self, layer: int, q: Array) -> Array:
        """Queries [T, H, D] (after RoPE) read what the layer may see, this batch included -> [T, H, D]."""

    def causal_conv(self, layer: int, x: Array, weight: Array) -> Array:
        """`ops.causal_conv` on a Recurrent layer's history."""

    def delta_rule(
        self, layer: int, q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array
    ) -> Array:
        """`ops.delta_rule` on a Recurrent layer's state."""

    def leave_layer(self, layer: int, hidden: Array) -> None:
        """Report a layer's output, the residual stream [T, E], to a debugger or a DFlash proposer."""
