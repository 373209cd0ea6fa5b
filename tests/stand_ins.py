"""A stand-in for each family: its kinds of cache, with almost no model around them, so that a draw costs little."""

from functools import cache

import numpy as np
from tiny_checkpoints import tiny_model

from refimpl.cache_spec import Heads, Paged, Recurrent, Shared, Sliding
from refimpl.device import open_device
from refimpl.models.model import Model

WIDTH = 16


def shrunk(layout, size):
    """Two paged layers and one of each other kind, in the family's order, with its heads and windows."""
    kept = {}
    for layer, memory in enumerate(layout):
        if isinstance(memory, Shared):
            source = next(number for number, old in enumerate(kept) if layout[old] == layout[memory.source])
            memory = Shared(source)
        elif isinstance(memory, Recurrent):
            memory = Recurrent(1, 1, 4, 4, memory.conv_size)
        else:
            heads = Heads(memory.heads.query_heads, memory.heads.kv_heads, size, size**-0.5)
            memory = Paged(heads, (1.0, 0.01)) if isinstance(memory, Paged) else Sliding(heads, memory.window)
        if list(kept.values()).count(memory) < 1 + isinstance(memory, Paged):
            kept[layer] = memory
    return list(kept.values())


class StandIn(Model):
    """Each layer looks its inputs up by token, adds what the layer before it found, and asks its cache."""

    vocab_size, max_ctx, width, step_bytes = 272, 8192, WIDTH, 1
    tokenizer, stop_ids, arithmetic = None, frozenset(), "float32"

    def __init__(self, family, size, device):
        self.family, self.size, self.name = family, size, f"a stand-in for {family}"
        self.fingerprint, self.layout = f"{family}-{size}", shrunk(tiny_model(family).layout, size)
        self.device, rng = open_device(device), np.random.default_rng(0)
        self.ops = self.device.ops

        def random(*shape, deviation=1.0):
            return self.device.upload(rng.normal(0, deviation, shape).astype(np.float32))

        self.embedding, self.lm_head, self.layers = random(272, WIDTH), random(272, WIDTH, deviation=0.2), []
        for memory in self.layout:
            if isinstance(memory, Recurrent):
                self.layers.append((random(272, 14), random(WIDTH, 4), random(12, memory.conv_size), random(1)))
            else:
                heads = (self.layout[memory.source] if isinstance(memory, Shared) else memory).heads
                table = random(272, (heads.query_heads + 2 * heads.kv_heads) * size)
                inputs = heads.query_heads * size
                self.layers.append((table, random(WIDTH, inputs, deviation=inputs**-0.5), heads))

    def __repr__(self):
        return f"stand_in({self.family!r}, {self.size})"

    def on_cpu(self):
        return stand_in(self.family, self.size)

    def forward(self, ids, cache):
        h = self.embed(ids)
        for layer, (memory, (table, output, *rest)) in enumerate(zip(self.layout, self.layers, strict=True)):
            x = self.ops.embed(table, ids) + h[:, :1] / 4
            if isinstance(memory, Recurrent):
                q, k, v = cache.causal_conv(layer, x[:, :12], rest[0]).reshape(-1, 3, 1, 4).swapaxes(0, 1)
                mixed = cache.delta_rule(layer, q, k, v, x[:, 12:13], x[:, 13:], rest[1], rest[1])
            else:
                x, heads = x.reshape(len(ids), -1, self.size), rest[0]
                if not isinstance(memory, Shared):
                    cache.store(layer, x[:, : heads.kv_heads], x[:, heads.kv_heads : 2 * heads.kv_heads])
                mixed = cache.attend(layer, x[:, 2 * heads.kv_heads :])
            h = h + self.ops.linear(mixed.reshape(len(ids), -1), output)
            cache.leave_layer(layer, h)
        return h


@cache
def stand_in(family, size=32, device="cpu"):
    return StandIn(family, size, device)
