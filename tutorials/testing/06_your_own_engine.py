# %% [markdown]
# # 6. Check your own engine
#
# So far the tests have called the code under test. But your engine may be in C++ or Rust, on a machine with no Python.
# **How do you test an engine that you cannot import?**
#
# Through files. The engine prints a *trace*, a line for each move of a chunk, and it writes out what its kernels give
# for some *test vectors*. The command `kvflash check` judges both. This is called *conformance testing*.
#
# Here is a small engine that shares no code with kvflash. It has lesson 1's pool, and always evicts the oldest chunk
# after the sinks. `"victim": "any"` tells the judge that this choice is the engine's own. With each move it logs a
# *digest*, a short hash of the block's bytes.

# %%
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from refimpl.app.cli.main import main
from refimpl.course.engine_exercise import check_my_engine
from refimpl.course.pictures import PROTECTED, RESIDENT, canvas, show, tiles


class Engine:
    def __init__(self, blocks, chunk, sinks, tail):
        self.chunk, self.sinks, self.tail, self.length = chunk, sinks, tail, 0
        self.pool, self.host = np.zeros((blocks, 2, chunk, 8), np.float32), {}  # a block has keys, and then values
        self.block_of, self.free = {}, list(range(blocks))
        sizes = {"blocks": blocks, "chunk": chunk, "sinks": sinks, "tail": tail}
        self.trace = [{"format": "kvflash-trace", "version": 1, "victim": "any", **sizes}]

    def log(self, event, **details):
        self.trace.append({"event": event, "position": self.length, **details})

    def digest(self, block):
        return f"{zlib.crc32(self.pool[block]):08x}"

    def write(self, key, value):
        """Store the next token's key and value, each [8]."""
        chunk, row = divmod(self.length, self.chunk)
        if row == 0:
            if not self.free:
                self.page_out(min(each for each in self.block_of if each >= self.sinks))
            self.block_of[chunk] = self.free.pop()
            self.log("open", chunk=chunk, block=self.block_of[chunk])
        self.pool[self.block_of[chunk], :, row] = key, value
        self.length += 1

    def page_out(self, chunk):
        block = self.block_of.pop(chunk)
        self.host[chunk] = self.pool[block].copy()
        self.free.append(block)
        self.log("page_out", chunk=chunk, block=block, digest=self.digest(block))

    def page_in(self, chunk):
        block = self.block_of[chunk] = self.free.pop()
        self.pool[block] = self.host[chunk]
        self.log("page_in", chunk=chunk, block=block, digest=self.digest(block))


# %% [markdown]
# ## A trace
#
# We write 32 tokens into 6 blocks of 4, and then swap chunk 3 for chunk 1. `kvflash(...)` runs the command as a shell
# would, and returns its exit status: 0 if all is right, and 1 if not.

# %%
scratch = tempfile.TemporaryDirectory()
TRACE, VECTORS = Path(scratch.name, "trace.jsonl"), Path(scratch.name, "vectors")


def kvflash(*arguments):
    print("$ kvflash", *(getattr(each, "name", each) for each in arguments))
    return main([str(each) for each in arguments])


def filled(kind):
    engine = kind(blocks=6, chunk=4, sinks=1, tail=2)
    for key, value in np.random.default_rng(0).standard_normal((32, 2, 8)):
        engine.write(key, value)
    return engine


def check_trace_of(engine):
    TRACE.write_text("".join(json.dumps(line, default=int) + "\n" for line in engine.trace))
    return kvflash("check", TRACE)


def swapped(engine):
    engine.log("reselect", scores=[0, 9, 1, 2, 8, 0, 0, 0])  # a trace must say why chunks move
    engine.page_out(3)
    engine.page_in(1)
    return engine


engine = swapped(filled(Engine))
print(*map(json.dumps, engine.trace[-5:]), sep="\n")
assert check_trace_of(engine) == 0

# %% [markdown]
# The judge replays those lines, and so knows where every chunk is without seeing the engine. We can do the same:

# %% tags=["plot"]
axes, pool, columns = canvas(3.4), 6 * [("", "white")], {}
for number, line in enumerate(engine.trace, 1):
    if line.get("event") in ("open", "page_in"):
        pool[line["block"]] = line["chunk"], RESIDENT
        columns[number] = [*pool[: line["block"]], (line["chunk"], PROTECTED), *pool[line["block"] + 1 :]]
tiles(axes, list(zip(*columns.values(), strict=True)), [f"block {block}" for block in range(6)])
axes.set_xticks(range(len(columns)), list(columns))
axes.set(xlabel="line of the trace", title="The pool, as the trace tells it (orange: the chunk that has just come)")
show()

# %% [markdown]
# ## Break it: bring back only the keys
#
# This is lesson 3's bug. Every chunk goes to the right block at the right time.


# %%
class KeysOnly(Engine):
    def page_in(self, chunk):
        block = self.block_of[chunk] = self.free.pop()
        self.pool[block, 0] = self.host[chunk][0]
        self.log("page_in", chunk=chunk, block=block, digest=self.digest(block))


# %% [markdown]
# **Predict.** Does the judge notice? Would it, if the trace had no digests, which are optional?

# %% tags=["answer"]
broken = swapped(filled(KeysOnly))
assert check_trace_of(broken) == 1
broken.trace = [{name: value for name, value in line.items() if name != "digest"} for line in broken.trace]
assert check_trace_of(broken) == 0

# %% [markdown] tags=["answer"]
# Only with them: the chunk comes back with another digest than it left with. A judge knows no more than the trace tells
# it. So hash the bytes where they land, and not the copy that you meant to put there.

# %% [markdown]
# ## Test vectors
#
# No trace shows what attention reads. For that, `kvflash check --write-vectors` writes the inputs of many calls, with
# lesson 5's edges among them. Your engine runs each, and saves its output beside them.
#
# This attention gathers the table's chunks, and masks in the usual way, with a score of minus infinity. It has `T`
# queries of `H` heads, which share `G` heads of keys and values. Chunk `n` lies in block `blocks[n]`, and starts at
# position `starts[n]`. A query sees the keys up to its own position, and if `window` is not 0, only the last `window`
# of them.


# %%
def usual_attention(q, keys, values, blocks, starts, positions, scale, window):
    """q [T, H, D], keys and values [B, G, C, D], blocks and starts [N], positions [T] -> [T, H, D]."""
    (_, kv_heads, chunk, size), out = keys.shape, np.empty_like(q)
    k, v = (rows[blocks].swapaxes(0, 1).reshape(kv_heads, -1, size) for rows in (keys, values))  # [G, S, D]
    held = (starts[:, None] + np.arange(chunk)).ravel()  # each of the S rows' positions
    for token, position in enumerate(positions):
        seen = (held <= position) & (held > position - window if window else True)
        scores = scale * q[token].reshape(kv_heads, -1, size) @ k.swapaxes(1, 2)  # [G, H / G, S]
        scores = np.where(seen, scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        out[token] = (weights @ v / weights.sum(axis=2, keepdims=True)).reshape(-1, size)
    return out


def check_outputs_of(attention):
    for path in VECTORS.glob("attention-*"):
        given = load_file(path)
        arrays = [given[name] for name in ("q", "keys", "values", "blocks", "starts", "positions")]
        with np.errstate(invalid="ignore"):
            output = attention(*arrays, given["scale"][0], given["window"][0])
        np.save(VECTORS / "outputs" / f"{path.stem}.npy", output)
    return kvflash("check", VECTORS, "--only", "attention")


assert kvflash("check", "--write-vectors", VECTORS) == 0

# %% [markdown]
# **Predict.** It fails on two of the vectors. Which of lesson 5's bugs does it have?

# %% tags=["answer"]
assert check_outputs_of(usual_attention) == 1
spoilt = [path.stem for path in sorted(VECTORS.glob("outputs/*.npy")) if np.isnan(np.load(path)).any()]
assert sorted(spoilt) == ["attention-nan", "attention-nan-window"]

# %% [markdown] tags=["answer"]
# Hidden rows get a weight of 0, and `0 * NaN` is NaN. They must be left out of the product altogether.

# %% [markdown]
# ## Exercise
#
# Make the engine your own, and get it through both checks.
#
# - `reselect` gets a score for each chunk, and logs them as `swapped` does. The sinks, the newest chunk and the `tail`
#   chunks before it stay. The other blocks go to the other chunks with the highest scores. All page-outs come before
#   the page-ins, and a chunk that stays does not move.
# - `attend` is `usual_attention`, mended.
#
# The checker tries pools of several sizes. Once it says `Right.`, the last lines run `kvflash check` itself.


# %%
class MyEngine(Engine):
    def reselect(self, scores):
        raise NotImplementedError("write reselect")

    @staticmethod
    def attend(q, keys, values, blocks, starts, positions, scale, window):
        raise NotImplementedError("write attend")


print(verdict := check_my_engine(MyEngine))
if verdict == "Right.":
    engine = filled(MyEngine)
    engine.reselect([0, 9, 7, 2, 1, 0, 0, 0])
    assert check_trace_of(engine) == check_outputs_of(engine.attend) == 0

# %% [markdown]
# ## Read next
#
# - [Checking your engine](../../docs/conformance.md): the whole format of a trace, with a pager in C++.
#   `kvflash trace FILE --html PAGE` draws any trace as a stepper.
# - [Checking your kernel](../../docs/kernel_checks.md): the other ops' vectors, and each tolerance.
# - [`judge.py`](../../refimpl/conformance/pagers/judge.py): the rules, as code.
