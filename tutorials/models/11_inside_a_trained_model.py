# %% [markdown]
# # 11. Inside a trained model
#
# The lessons so far ran on random weights, in which no part has a job. Training gives each one. **Which part of a model
# finds a fact, and what do the others do?**
#
# We open the tiny Qwen of [the first lesson](../start/01_words_in_words_out.py). Layer 0 is a DeltaNet, layer 1 is
# attention with four heads, and each has four experts. `Watched` is lesson 7's cache, and also keeps the last query.

# %%
from collections import Counter, defaultdict

import numpy as np

from refimpl.course.pictures import canvas, show
from refimpl.course.swapping import swapped_in
from refimpl.course.village import load_trained, riddle
from refimpl.course.village.heads_exercise import Watched, check_retrieval_head, weights_of
from refimpl.course.village.stories import DEEDS, JOBS, WORDS

model = load_trained("qwen")


def read(text):
    """The cache after this text, and the word that the model would write next."""
    cache = Watched(model)
    logits = [cache.run(token) for token in model.tokenizer.encode(text)]
    return cache, WORDS[logits[-1].argmax()]


asked = riddle(seed=3, words=100, facts=9)
cache, word = read(asked.prompt)
print(asked.prompt, word.upper())
assert word == asked.deed

# %% [markdown]
# ## Which head looks it up
#
# The last token is a job, and its query reads every key of layer 1. `weights_of` gives the softmax of lesson 1.
#
# **Predict.** Where does it look: at the same job in the story, or at the deed after it?

# %% tags=["answer"]
weights = weights_of(cache.query, cache.keys[1], model.layout[1].heads.scale)  # [heads, positions]
print("each head's weight on the deed:", weights[:, asked.position].round(2))
assert weights[:, asked.position].min() > 0.7 > 0.1 > weights[:, asked.position - 1].max()

# %% tags=["answer", "plot"]
axes, words = canvas(2.8), asked.prompt.split()
told = [position for position, word in enumerate(words) if word in JOBS or word in DEEDS]
axes.imshow(weights[:, told], cmap="Blues", vmin=0, vmax=1, aspect="auto")
axes.set_xticks(range(len(told)), [words[position] for position in told], rotation=90)
axes.set(yticks=range(4), ylabel="head", title=f"Where the last '{asked.job}' looks, among the jobs and deeds")
show()

# %% [markdown] tags=["answer"]
# At the deed. Its key says "I follow this job", and its value says which deed it is. A head that works like this is
# called an *induction head*, or a *retrieval head*. This model has nothing else to do, so all four heads work so. A
# large model has a few among hundreds, and the policy `scan` is built to listen to those.

# %% [markdown]
# ## What DeltaNet's state forgets
#
# The deed's key can name the job only because layer 0 has passed it on. Could layer 0 not keep the whole fact? We read
# two stories that differ in one deed, and measure how far apart the two states are after each later token.
#
# **Predict.** After 50 more tokens, how much of that difference is left: nearly all, or nearly none?

# %% tags=["answer"]
later = model.tokenizer.encode(riddle(seed=4, words=80, facts=4).story)[:60]
(one, _), (other, _) = read("the poet sings"), read("the poet yawns")
apart = []
for token in later:
    apart.append(np.linalg.norm(one.states[0] - other.states[0], axis=(1, 2)))  # for each of the four heads
    one.run(token), other.run(token)
left = np.array(apart) / np.max(apart, axis=0)
print("left after 50 tokens, by head:", left[50].round(3))
assert np.sort(left[50])[-2] < 0.01 and 0.2 < left[50].max() < 0.35

# %% tags=["answer", "plot"]
axes = canvas()
axes.plot(left, label=[f"head {head}" for head in range(4)])
axes.set(
    xlabel="tokens since the deed", ylabel="share of the largest difference", title="DeltaNet's state forgets a deed"
)
axes.legend()
show()

# %% [markdown] tags=["answer"]
# Nearly none in three heads, and about a quarter in the slowest. Every token fades the state, and writes over part of
# it. Each head has its own pace, but a state of fixed size cannot keep everything. Attention's rows do not fade.

# %% [markdown]
# ## Where the router sends a word
#
# Each token goes to two of the four experts. We put a spy in place of `route`, and note each word's first choice in
# layer 0.
#
# **Predict.** Nobody told the router what a job or a deed is. Does it treat them alike?

# %% tags=["answer"]
choices = []


def spy(logits, top_k, scoring, bias):
    chosen = np.argsort(-logits)[:top_k]
    choices.append(int(chosen[0]))
    shares = np.exp(logits[chosen])
    return chosen, shares / shares.sum()


story = riddle(seed=5, words=300, facts=40).story
with swapped_in(model, route=spy):
    read(story)
sent = defaultdict(Counter)
for word, expert in zip(story.split(), choices[::2], strict=True):  # the layers take turns
    kind = "jobs" if word in JOBS else "deeds" if word in DEEDS else word if word in ("the", ".") else "weather"
    sent[kind][expert] += 1
for kind, experts in sent.items():
    print(f"{kind:8}", "  ".join(f"expert {expert}: {count:3}" for expert, count in experts.most_common()))
assert len(sent["jobs"]) == 1 and not sent["jobs"].keys() & sent["deeds"].keys() and len(sent["weather"]) == 4
assert max(sent["deeds"].values()) > 0.9 * sent["deeds"].total()

# %% [markdown] tags=["answer"]
# No. Every job goes to one expert, and nearly every deed to another. But the words about the weather are spread over
# all four. Experts divide the work in whatever way lowers the loss, and not by our kinds of word.

# %% [markdown]
# ## Break it: hide one key
#
# **Predict.** Attention may read every position but the deed's. DeltaNet still sees the whole text. Is the answer
# right?


# %% tags=["answer"]
def all_but_the_deed(layout, layer, position):
    return layer, [each for each in range(position + 1) if each != asked.position or each == position]


with swapped_in(model, rows_to_read=all_but_the_deed):
    _, word = read(asked.prompt)
print(asked.opening, word)
assert word != asked.deed

# %% [markdown] tags=["answer"]
# No. The answer hung on one row of one layer's cache. That is why a pool must not lose a row, even in a hybrid.

# %% [markdown]
# ## Exercise
#
# Find a model's best retrieval head. You get the weights of several riddles, and where each one's deed is. Return the
# head that puts the most weight on the deed, on average. The checker tries the trained Qwen, Gemma and Laguna.


# %%
def retrieval_head(weights, positions):
    """A list of weights [heads, that riddle's length], and a list of the deeds' positions -> a head's number."""
    raise NotImplementedError("write retrieval_head")


print(check_retrieval_head(retrieval_head))

# %% [markdown]
# ## Read next
#
# - [`train.py`](../../refimpl/course/village/train.py): how these models were trained.
# - Olsson et al., [In-context Learning and Induction Heads](https://arxiv.org/abs/2209.11895), 2022.
# - Wu et al., [Retrieval Head Mechanistically Explains Long-Context
#   Factuality](https://arxiv.org/abs/2404.15574), 2024.
