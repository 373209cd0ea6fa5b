# %% [markdown]
# # 9. Snapshots
#
# Reading a long document into the cache, the *prefill*, can take minutes. It should have to be done only once. So an
# engine can save a context to a file, a *snapshot*, and load it later. **What must be saved, so that a loaded context
# goes on with the same bits as one that never stopped?**
#
# The model is a tiny hybrid Qwen with random weights, so it has a recurrent state as well as paged layers (lesson 6).
# `POOL` has `exact=False`, so it runs under the policy `scan`, which leaves more to save than exact mode does. We stop
# it at an awkward moment: in the middle of a chunk, and between two reselects, which `tau=8` puts 8 generated tokens
# apart.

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

# %% [markdown]
# **Predict.** The pool holds 6 chunks, and the text has 14. How many chunks are in the file?

# %% tags=["answer"]
tensors = load_file(path)
for name, tensor in tensors.items():
    print(f"{name:10} {tensor.dtype!s:8} {tensor.shape}")
assert len(tensors["chunks"]) == 14 and len(tensors["resident"]) == 6

# %% [markdown] tags=["answer"]
# All 14, since any of them may be recalled later. The file says which were resident, but not which block each was in,
# because lesson 4 showed that this makes no difference. Beside the chunks it has the recurrent state, the logits for
# the next token, the latest queries for the policy, and the last reselect's scores, which decide the next evictions.
# The `details` hold the *countdown*: how many tokens are left before the next reselect.

# %% [markdown]
# A context that is loaded from that file goes on exactly as the original does. This is the guarantee called **Resume**.


# %%
def go_on(context):
    """The logits after each of 20 more tokens: [20, V]."""
    return np.array([context.logits for _ in context.generate(20)])


expected = go_on(original)
assert go_on(Context.load(path, model)).tobytes() == expected.tobytes()

# %% [markdown]
# ## Break it
#
# We load it three more times, and each time we wipe something that an engine might not think to save.


# %%
def lose_the_recurrent_state(context):
    context.sequence.cache.recurrent.buffer.fill(0)


def lose_the_chunks_on_the_host(context):
    for chunk in context.sequence.pager.host.held:
        context.sequence.pager.host[chunk].fill(0)


def lose_the_countdown(context):
    context._countdown = None


# %% [markdown]
# **Predict.** Which of these losses show in the very first token, and which only later?

# %% tags=["answer"]
errors = {}
for lose in (lose_the_recurrent_state, lose_the_chunks_on_the_host, lose_the_countdown):
    context = Context.load(path, model)
    lose(context)
    errors[lose.__name__.replace("_", " ")] = np.abs(go_on(context) - expected).max(axis=1)
first_wrong = [1 + int(np.flatnonzero(error)[0]) for error in errors.values()]
print(first_wrong)
assert first_wrong == [1, 4, 4]

# %% tags=["answer", "plot"]
axes = canvas()
for label, error in errors.items():
    axes.plot(range(1, 21), error, "o-", label=label)
axes.set(xticks=range(1, 21), xlabel="tokens after loading", ylabel="largest error in a logit")
axes.set_title("Three incomplete snapshots")
axes.legend()
show()

# %% [markdown] tags=["answer"]
# The lost state shows at once. The other two give three perfect tokens, and go wrong only when the next reselect is
# due: one recalls chunks of zeros, and the other misses that reselect. A test that loads a snapshot and compares a
# single token would pass them both.

# %% [markdown]
# A damaged file could go wrong just as quietly, so a snapshot has a checksum. Here we flip one bit of it:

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
# Prompts often begin alike, with the same system prompt or the same document. *Prefix caching* reads such a beginning
# once. Our `PrefixCache` is a folder of snapshots, called *entries*, which it finds by their tokens. Three things limit
# where an entry can be used:
#
# - The prompt must begin with *all* of the entry, because a recurrent state cannot be cut back (lesson 6).
# - The entry must end before the tokens that the lookahead will probe (lesson 7), which here are the last 8. As the
#   next question may be very short, the entry for a document leaves the document's own last 8 tokens unread.
# - A prompt is read in *batches*, here of 4 tokens, and an entry ends where a batch does. The rest of the prompt is
#   then cut into the same batches as it would be with no cache, and so gives the same bits.
#
# **Predict.** Two different questions of 5 tokens follow the same document of 50. How many tokens does the second
# prompt get from the cache?

# %% tags=["answer"]
cache, reused = PrefixCache(Path(scratch.name, "cache")), []
for seed in (1, 2):
    prompt, context = random_text(50) + random_text(5, seed), Context(model, **POOL)
    reused.append(cache.prefill(context, prompt, document_end=50))
    logits = context.feed(prompt[len(context) :], lookahead=True)
    assert logits.tobytes() == Context(model, **POOL).feed(prompt, lookahead=True).tobytes()
print(reused)
assert reused == [0, 44]
scratch.cleanup()

# %% [markdown] tags=["answer"]
# It gets 44. The first prompt left two entries. That for the document ends at 40, the last multiple of 4 up to 50 - 8.
# That for the whole prompt ends at 44, the last multiple of 4 up to 55 - 8. Those 44 tokens all lie within the
# document, so the second prompt can use that entry too, and the longer one wins.

# %% [markdown]
# ## Exercise
#
# Write the look-up. An entry is usable if the prompt begins with the whole of it, and has at least `window` tokens
# after it.


# %%
def usable_prefix(entries, prompt, window):
    """Each entry is a list of tokens. Return the length of the longest that this prompt can use, or 0."""
    raise NotImplementedError("write usable_prefix")


print(check_usable_prefix(usable_prefix))

# %% [markdown]
# ## Read next
#
# - `save` and `load` in [`refimpl/context.py`](../../refimpl/context.py), and the file's format in
#   [Snapshots](../../docs/snapshots.md).
# - [`refimpl/prefix_cache.py`](../../refimpl/prefix_cache.py): what else goes into an entry's key.
# - Zheng et al., [SGLang](https://arxiv.org/abs/2312.07104), 2023: RadixAttention, a prefix cache in the form of a
#   tree.
# - Pan et al., [Marconi](https://arxiv.org/abs/2411.19379), 2024: prefix caching for models with recurrent state.
