"""The checks of the paging lessons, and of the learner's pager. Each takes an answer, and gives "Right." or a hint."""

import textwrap
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from refimpl.cache_spec import Heads
from refimpl.conformance import BrokenRule, WrongOutput, check_pager, check_quantisation
from refimpl.conformance.cases import attention_case
from refimpl.context import Context
from refimpl.course.grading.verdicts import exercise, require
from refimpl.course.lookup_model import recall
from refimpl.course.tiny_models import CONFIGS, POOL, random_text, tiny_model
from refimpl.device import CpuDevice
from refimpl.ops.formats.kv import FORMATS
from refimpl.paging.page_table import PageTable
from refimpl.paging.pool import Pool

Answer = Callable[..., Any]


@exercise
def check_pool_bytes(pool_bytes: Answer) -> None:
    formats = ["f32", "f16", "q8_0", "q4_0"]
    for layers, kv_heads, size, slots, kv in product([1, 3], [1, 2], [32, 96], [24, 40], formats):
        real = Pool(CpuDevice(), slots // 4, layers, Heads(6, kv_heads, size, 1), 4, FORMATS[kv]).memory.nbytes
        given = pool_bytes(layers, kv_heads, size, slots, kv)
        require(
            given == real, f"a real pool of {layers=}, {kv_heads=}, {size=}, {slots=}, {kv=} has {real}, not {given}."
        )


@exercise
def check_position_in(position_in: Answer) -> None:
    for length, chunk, blocks in [(0, 4, 6), (6, 4, 6), (24, 4, 6), (41, 4, 6), (31, 3, 8)]:
        table = PageTable(blocks=blocks, chunk=chunk, sinks=1, tail=2, placement_seed=length)
        table.append(length)
        held = {table.slot(position): position for position in range(length) if position // chunk in table.block_of}
        for slot in range(blocks * chunk):
            given, right = position_in(table, slot), held.get(slot, -1)
            require(given == right, f"in {table}, of {chunk} each, slot {slot} should give {right}, not {given}.")


def _pool_case(chunks: tuple[int, ...] = (0, 2, 5, 6), **options: Any) -> tuple[list[Any], np.ndarray]:
    """The arguments of the learner's attention, for a pool of 24 slots as it lies, and the right answer [D]."""
    sizes: dict[str, Any] = {"chunk": 4, "unwritten": 1, "tokens": 2, "kv_heads": 1, "group": 1, "size": 32}
    case = attention_case(chunks=chunks, free=6 - len(chunks), **sizes | options)
    q, keys, values, blocks, starts, positions, scale, _ = case.inputs.values()
    held = np.full((6, 4), -1)
    held[blocks] = starts[:, None] + np.arange(4)
    arguments = [q[0, 0], positions[0], keys.reshape(24, 32), values.reshape(24, 32), held.ravel(), scale]
    return arguments, case.expected()[0, 0]


def _attended(attention: Answer, arguments: list[Any]) -> np.ndarray:
    with np.errstate(all="ignore"):
        given = attention(*arguments)
    require(np.shape(given) == (32,), "it should return 32 numbers.")
    return np.asarray(given)


def _masks_well(attention: Answer) -> None:
    far_apart = "it fails when the scores lie thousands apart. Subtract the largest: no other choice is safe."
    cases: list[tuple[dict[str, Any], str]] = [
        ({}, "it is wrong. Scale the scores, and let the query see itself, but no later position and no slot of -1."),
        ({"chunks": (0, 3, 7, 8, 9), "sharpness": 2}, "it fails at another `position` and `scale`. Use those given."),
        ({"hidden": "nan"}, "a hidden slot got into the sum, and it held NaN."),
        ({"scores": "negative", "hidden": "zeros"}, "it fails when all scores are near -110. Subtract the largest."),
        ({"sharpness": 1024}, far_apart),
        ({"sharpness": -1024}, far_apart),  # the same scores, in the opposite order
    ]
    for options, hint in cases:
        arguments, right = _pool_case(placement=1, **options)
        require(np.allclose(_attended(attention, arguments), right, atol=1e-4), hint)


check_masked_attention = exercise(_masks_well)


def _with_cancellation(arguments: list[Any]) -> list[Any]:
    """Equal weights, and in each dimension two huge values that cancel. They swallow whatever is added between them."""
    query, position, keys, values, held, scale = arguments
    in_text_order = [slot for slot in np.argsort(held) if 0 <= held[slot] <= position]
    for dim in range(values.shape[1]):
        values[np.random.default_rng(dim).choice(in_text_order, 2, replace=False), dim] = 2.0**80, -(2.0**80)
    return [0 * query, position, keys, values, held, scale]


@exercise
def check_relocation(attention: Answer) -> None:
    _masks_well(attention)
    pools = [_pool_case(placement=seed)[0] for seed in range(20)]
    results = {_attended(attention, pool).tobytes() for pool in pools}
    require(len(results) == 1, f"20 placements gave {len(results)} different results. In what order do you sum?")
    require(
        len({_attended(attention, _with_cancellation(pool)).tobytes() for pool in pools}) == 1,
        "with large values that cancel, the placement shows again. Float64 or rounding only hides it. Fix the order.",
    )


@exercise
def check_q8_0(round_trip: Answer) -> None:
    try:
        with np.errstate(all="ignore"):
            check_quantisation(round_trip, "q8_0", examples=10)
    except WrongOutput as wrong:
        usual = (
            "a scale for each 32; multiply by 1 / scale in float32; halves go away from 0; only then round the scale"
        )
        raise AssertionError(f"{wrong}.\n    The usual slips: {usual}.") from None


@exercise
def check_bytes_per_token(bytes_per_token: Answer) -> None:
    unusual: list[tuple[str, dict[str, Any]]] = [
        ("llama", {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64}),
        ("gemma4", {"global_head_dim": 96}),  # its full layers have larger heads than its sliding ones
    ]
    for family, changes in [*((family, {}) for family in CONFIGS), *unusual]:
        model, name = tiny_model(family, **changes), f"{family} with {changes}" if changes else family
        real, given = Context(model, **POOL).stats.pool_bytes // POOL["pool"], bytes_per_token(model.layout)
        require(given == real, f"the pool of the tiny {name} has {real} bytes a slot, not {given}.")


@exercise
def check_votes(votes: Answer) -> None:
    diffuse, sharp = [0.4, 0.2, 0.2, 0.1, 0.1], [0.02, 0.02, 0.9, 0.03, 0.03]
    scores = np.asarray(votes(np.array([diffuse] * 9 + [sharp])), float)
    require(scores.shape == (5,), "it should return one score for each chunk.")
    require(scores.argmax() == 2, "one sharp head should outvote nine diffuse ones.")
    require(
        np.isclose(scores[2], (9 * 0.2**8 + 0.9**8) / 10),
        "a vote is the mean of share ** 8, or at least (not plus) 0.9 of the last.",
    )
    require(np.isclose(scores[3], 0.9 * scores[2]), "the chunk after the winner should get 0.9 of its vote.")
    require(scores[4] < 1e-6 and scores[1] < 1e-3, "a vote runs on by one chunk only, and only forwards.")
    require(votes(np.array([[0.0, 0.0, 1.0]]))[0] == 0, "the first chunk has none before it.")
    for heads, chunks in [(1, 9), (4, 6), (7, 12)]:
        shares = np.random.default_rng(heads).dirichlet(np.ones(chunks), heads)
        own, given = (shares**8).mean(axis=0), np.asarray(votes(shares.copy()), float)
        require(given.shape == (chunks,), "it should return one score for each chunk.")
        for chunk, right in enumerate(np.maximum(own, 0.9 * np.append(0, own[:-1]))):
            require(
                np.isclose(given[chunk], right, rtol=1e-4, atol=0),
                f"on random shares, chunk {chunk} should get {right:.3g}, not {given[chunk]:.3g}. Every chunk has "
                "its own vote, and passes 0.9 of that on to the next.",
            )


@exercise
def check_policy(policy: Any) -> None:
    summary = policy.summarise(np.ones((4, 32), np.float32))
    parts = (
        summary.values() if isinstance(summary, dict) else summary if isinstance(summary, tuple | list) else [summary]
    )
    size = sum(np.asarray(part).nbytes for part in parts)
    require(size <= 48, f"a chunk's summary takes {size} bytes. Its signs and four numbers take 48 at most.")
    share = recall(policy, length=1026)
    hint = "A key's largest element is one that all keys share, so try its average size."
    require(share >= 0.9, f"it answers {share:.0%} of the questions about 1,026 tokens, and should answer 90%. {hint}")


@exercise
def check_usable_prefix(usable: Answer) -> None:
    text = random_text(28)
    for entries, length, window, right, hint in [
        ([], 28, 8, 0, "with no entries"),
        ([text[:8], text[:16], text[:12]], 28, 8, 16, "the longest wins"),
        ([text[:8], [*text[:15], 999]], 28, 8, 8, "an entry cannot be cut back to the part that matches"),
        ([text[:8], [999, *text[1:16]]], 28, 8, 8, "every token must match"),
        ([text[:8], [*text[:9], 999, *text[10:16]]], 28, 8, 8, "every token must match, those in the middle too"),
        ([text[:8], [*text[:9], text[10], text[9], *text[11:16]]], 28, 8, 8, "the tokens must be in the same order"),
        ([text[:8], text[2:16]], 28, 8, 8, "the entry must match at the prompt's very start"),
        ([text[:16], text[:24]], 28, 8, 16, "the last 8 tokens must be left for the lookahead"),
        ([text[:20]], 28, 8, 20, "an entry may end just where the window begins"),
        ([text[:16], text[:21]], 28, 8, 16, "an entry may not reach even one token into the window"),
        ([text[:16], text[:25], text[:26]], 28, 3, 25, "`window` is 3 here"),
        ([text[:4], text[:8], text[:16]], 12, 5, 4, "this prompt has 12 tokens, and `window` is 5"),
        ([text[:2]], 6, 8, 0, "this prompt is shorter than its window"),
    ]:
        given = usable(entries, text[:length], window)
        require(given == right, f"{hint}: that gives {right}, not {given}.")


def _guesses_asked_for(chunk: int, tau: int, start: int, count: int) -> dict[int, int]:
    """By position, while the engine generates `count` tokens after a prompt of `start`."""
    asked: dict[int, int] = {}

    class Listening:
        def propose(self, context: Context, root: int, n: int) -> list[int]:
            asked[len(context)] = n
            return []

    settings: dict[str, Any] = POOL | {"pool": 6 * chunk, "chunk": chunk}
    context = Context(tiny_model("llama"), **settings, tau=tau, proposer=Listening(), gate=None)
    context.feed(random_text(start))
    list(context.generate(count + chunk, stop=[]))  # so that the end of the reply is never the limit
    return {position: asked.get(position, 0) for position in range(start, start + count)}


@exercise
def check_guesses_allowed(guesses_allowed: Answer) -> None:
    for chunk, tau, start in [(4, 7, 30), (6, 11, 38)]:
        for position, right in _guesses_asked_for(chunk, tau, start, count=22).items():
            countdown = tau - (position - start) % tau
            given, case = guesses_allowed(position, chunk, countdown), f"{position=}, {chunk=} and {countdown=}"
            require(given == right, f"at {case} the engine asks for {right}, not {given}.")


@exercise
def check_my_pager(make_pager: Answer) -> None:
    make_pager(blocks=6, chunk=4, sinks=1, tail=2).append(40)  # an unfilled gap shows here, and needs no shrinking
    try:
        check_pager(make_pager)
    except BrokenRule as broken:
        calls = "\n".join(line.partition(": ")[2] for line in broken.__notes__[0].splitlines())
        words = str(broken).replace(f"line {broken.line}", "the last call")
        raise AssertionError(f"{words}\n{textwrap.indent(calls, '    ')}") from None
