# %% [markdown]
# # 9. Snapshots
#
# A long document should be read once. **What must be saved, so that a loaded context goes on with the same bits as
# one that never stopped?**
#
# The model is a tiny hybrid Qwen with random weights. We stop it at an awkward moment: in the middle of a chunk, and
# between two reselects, which `tau=8` puts 8 tokens apart.
#
# **Predict.** Its pool holds 6 chunks, and the text has 14. How many are in the file?

# %%
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from refimpl import Context, KVFlashError, PrefixCache
from refimpl.course.exercises import check_usable_prefix
from refimpl.course.pictures import canvas, show
from refimpl.course.tiny_models import POOL, random_text, tiny_model

scratch = tempfile.TemporaryDirectory()
path, model = Path(scratch.name, "snapshot.safetensors"), tiny_model("qwen3_5")

original = Context(model, **POOL, tau=8)
original.feed(random_text(50), lookahead=True)
list(original.generate(5))
original.save(path)

tensors = load_file(path)
for name, tensor in tensors.items():
    print(f"{name:10} {tensor.dtype!s:8} {tensor.shape}")
assert len(tensors["chunks"]) == 14 and len(tensors["resident"]) == 6

# %% [markdown]
# All 14, in text order, since any of them may be recalled. Which block held a chunk is not saved: by lesson 4 it
# makes no difference. Beside them are the recurrent state, the last logits, the recent queries and the last scores.
# The `details` hold the countdown to the next reselect.


# %%
def go_on(context):
    """The logits after each of 20 more tokens: [20, V]."""
    return np.array([context.logits for _ in context.generate(20)])


expected = go_on(original)
assert go_on(Context.load(path, model)).tobytes() == expected.tobytes()

# %% [markdown]
# ## Break it
#
# We load it three more times, and each time lose something that an engine might not think to save.
#
# **Predict.** Which losses show in the very first token, and which only later?


# %%
def lose_the_recurrent_state(context):
    context.sequence.cache.recurrent.buffer.fill(0)


def lose_the_chunks_on_the_host(context):
    for chunk in context.sequence.pager.host.held:
        context.sequence.pager.host[chunk].fill(0)


def lose_the_countdown(context):
    context._countdown = None


axes, first_wrong = canvas(), []
for lose in (lose_the_recurrent_state, lose_the_chunks_on_the_host, lose_the_countdown):
    context = Context.load(path, model)
    lose(context)
    error = np.abs(go_on(context) - expected).max(axis=1)
    first_wrong.append(1 + int(np.flatnonzero(error)[0]))
    axes.plot(range(1, 21), error, "o-", label=lose.__name__.replace("_", " "))
print(first_wrong)
assert first_wrong == [1, 4, 4]

axes.set(
    xticks=range(1, 21),
    xlabel="tokens after loading",
    ylabel="largest error in a logit",
    title="Three incomplete snapshots",
)
axes.legend()
show()

# %% [markdown]
# The state shows at once. The other two give three perfect tokens, and go wrong when the next reselect is due. A test
# that loads a snapshot and compares one token would pass them both.
#
# Damage to the file itself is caught by a checksum:

# %%
damaged = bytearray(path.read_bytes())
damaged[len(damaged) // 2] ^= 1
path.write_bytes(damaged)
try:
    Context.load(path, model)
except KVFlashError as refusal:
    print(str(refusal).replace(scratch.name, "..."))
else:
    raise AssertionError("that should have been refused")

# %% [markdown]
# ## The prefix cache
#
# A prefix cache is a folder of snapshots, found by their tokens. A state cannot be cut back (lesson 6), so an entry
# serves only a prompt that begins with *all* of it. And it must end before the lookahead window, which here is the
# last 8 tokens. A prompt is read in *batches*, here of 4 tokens, and an entry ends where a batch does.
#
# **Predict.** Two questions of 5 tokens follow the same document of 50. How many tokens does the second get from the
# cache?

# %%
cache, reused = PrefixCache(Path(scratch.name, "cache")), []
for seed in (1, 2):
    prompt, context = random_text(50) + random_text(5, seed), Context(model, **POOL)
    reused.append(cache.prefill(context, prompt, document_end=50))
    logits = context.feed(prompt[len(context) :], lookahead=True)
    assert logits.tobytes() == Context(model, **POOL).feed(prompt, lookahead=True).tobytes()
print(reused)
assert reused == [0, 44]
scratch.cleanup()

# %% [markdown]
# 44: the window starts at 47, and that is the last multiple of 4 before it. Ending with a batch is what gives a hit
# the very bits of a cold run.
#
# ## Exercise
#
# Write the look-up. The prompt must begin with the whole entry, and have at least `window` tokens after it.


# %%
def usable_prefix(entries, prompt, window):
    """Each entry is a list of tokens. Return the length of the longest that this prompt can use, or 0."""
    raise NotImplementedError("write usable_prefix")


print(check_usable_prefix(usable_prefix))
