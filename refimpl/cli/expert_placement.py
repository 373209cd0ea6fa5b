"""How many of a mixture's experts can stay on a GPU ("hot"), and whether a pool helps. It is arithmetic only.

Every byte reserved for KV is a byte that holds no expert. A pool reserves less than the whole context does,
so it can keep experts hot that would otherwise run from host memory ("cold").
"""

from dataclasses import dataclass

from refimpl.errors import KVFlashError
from refimpl.memory import format_bytes

MIB = 1 << 20
WARM = 200 * MIB  # what a GPU takes once it has started to run
SAFETY = 512 * MIB
DRAFTER_WITH_SAFETY = (1200 + 256) * MIB


@dataclass(frozen=True)
class Placement:
    reserved: int  # bytes of KV
    budget: int  # bytes of experts
    hot: int
    cold: int


@dataclass(frozen=True)
class MixtureOnGpu:
    """Sizes are in bytes. The experts are all of one size, so their use decides which are hot but not how many."""

    gpu: int
    core: int  # in use before any expert or KV
    experts: int  # in all layers together
    expert_size: int
    least_hot: int  # those that one token runs: each layer keeps that many
    kv_per_token: int
    max_ctx: int
    drafter: bool = False

    @property
    def fixed(self) -> int:
        return self.core + WARM + (DRAFTER_WITH_SAFETY if self.drafter else SAFETY)

    @property
    def all_hot_with_full_cache(self) -> bool:
        """Then, and only then, a pool saves nothing. If all are hot with a pool, the pool may be the reason."""
        return self.gpu - self.fixed - self.kv_per_token * self.max_ctx >= self.experts * self.expert_size

    def place(self, pool: int | None) -> Placement:
        """`pool` is in slots; None is the full cache."""
        tokens = pool if pool and pool < self.max_ctx and not self.all_hot_with_full_cache else self.max_ctx
        reserved = tokens * self.kv_per_token
        budget = min(max(self.gpu - self.fixed - reserved, 0), self.experts * self.expert_size)
        hot = budget // self.expert_size
        if hot < self.least_hot:
            raise KVFlashError(
                f"{format_bytes(reserved)} of KV leaves {format_bytes(budget)} for experts, and those of one token "
                f"take {format_bytes(self.least_hot * self.expert_size)}; lower the pool or use a larger GPU"
            )
        return Placement(reserved, budget, hot, self.experts - hot)
