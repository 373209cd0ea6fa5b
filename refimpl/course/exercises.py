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
    for layers, kv_heads, size, slots, kv in product([1, 3], [1, 2], [32, 96], [24], ["f32", "f16", "q8_0", "q4_0"]):
        real = Pool(CpuDevice(), slots // 4, layers, Heads(6, kv_heads, size, 1), 4, FORMATS[kv]).memory.nbytes
        given = pool_bytes(layers, kv_heads, size, slots, kv)
        require(
            given == real, f"a real pool of {layers=}, {kv_heads=}, {size=}, {slots=}, {kv=} has {real}, not {given}."
        )


@exercise
def check_position_in(position_in: Answer) -> None:
    for length, chunk in [(0, 4), (6, 4), (24, 4), (41, 4), (31, 3)]:
        table = PageTable(blocks=6, chunk=chunk, sinks=1, tail=2, placement_seed=length)
        table.append(length)
        held = {table.slot(position): position for position in range(length) if position // chunk in table.block_of}
        for slot in range(6 * chunk):
            given, right = position_in(table, slot), held.get(slot, -1)
            require(given == right, f"in {table}, of {chunk} each, slot {slot} should give {right}, not {given}.")


def _attention_over_slots(attention: Answer, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """What the learner's function gives for a pool as it lies, and what it should: [D], [D]."""
    case = attention_case(chunks=(0, 2, 5, 6), chunk=4, unwritten=1, tokens=2, kv_heads=1, group=1, size=32, **options)
    q, keys, values, blocks, starts, positions, scale, _ = case.inputs.values()
    held = np.full((6, 4), -1)
    held[blocks] = starts[:, None] + np.arange(4)
    with np.errstate(all="ignore"):
        given = attention(q[0, 0], positions[0], keys.reshape(24, 32), values.reshape(24, 32), held.ravel(), scale)
    require(np.shape(given) == (32,), "it should return 32 numbers.")
    return np.asarray(given), case.expected()[0, 0]


def _masks_well(attention: Answer) -> None:
    for options, hint in [
        ({}, "it is wrong. Scale the scores, and let the query see itself, but no later position and no slot of -1."),
        ({"hidden": "nan"}, "a hidden slot got into the sum, and it held NaN."),
        ({"scores": "negative", "hidden": "zeros"}, "it fails when all scores are near -110. Subtract the largest."),
    ]:
        require(np.allclose(*_attention_over_slots(attention, placement=1, **options), atol=1e-4), hint)


check_masked_attention = exercise(_masks_well)


@exercise
def check_relocation(attention: Answer) -> None:
    _masks_well(attention)
    results = {_attention_over_slots(attention, placement=seed)[0].tobytes() for seed in range(20)}
    require(len(results) == 1, f"20 placements gave {len(results)} different results. In what order do you sum?")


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
    for family in CONFIGS:
        model = tiny_model(family)
        real, given = Context(model, **POOL).stats.pool_bytes // POOL["pool"], bytes_per_token(model.layout)
        require(given == real, f"the pool of the tiny {family} has {real} bytes a slot, not {given}.")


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
    prompt = random_text(28)
    for entries, right, hint in [
        ([], 0, "with no entries"),
        ([prompt[:8], prompt[:16], prompt[:12]], 16, "the longest wins"),
        ([prompt[:8], [*prompt[:15], 999]], 8, "an entry cannot be cut back to the part that matches"),
        ([prompt[:8], [999, *prompt[1:16]]], 8, "every token must match"),
        ([prompt[:16], prompt[:24]], 16, "the last 8 tokens must be left for the lookahead"),
        ([prompt[:20]], 20, "an entry may end just where the window begins"),
    ]:
        given = usable(entries, prompt, 8)
        require(given == right, f"{hint}: that gives {right}, not {given}.")


@exercise
def check_guesses_allowed(guesses_allowed: Answer) -> None:
    asked: dict[int, int] = {}

    class Listening:
        def propose(self, context: Context, root: int, n: int) -> list[int]:
            asked[len(context)] = n
            return []

    context = Context(tiny_model("llama"), **POOL, tau=7, proposer=Listening(), gate=None)
    context.feed(random_text(30))
    list(context.generate(40))
    for position in range(30, 60):
        countdown, right = 7 - (position - 30) % 7, asked.get(position, 0)
        given = guesses_allowed(position, 4, countdown)
        require(given == right, f"at {position=}, chunk=4 and {countdown=} the engine asks for {right}, not {given}.")


@exercise
def check_my_pager(make_pager: Answer) -> None:
    make_pager(blocks=6, chunk=4, sinks=1, tail=2).append(40)  # an unfilled gap shows here, and needs no shrinking
    try:
        check_pager(make_pager)
    except BrokenRule as broken:
        calls = "\n".join(line.partition(": ")[2] for line in broken.__notes__[0].splitlines())
        words = str(broken).replace(f"line {broken.line}", "the last call")
        raise AssertionError(f"{words}\n{textwrap.indent(calls, '    ')}") from None
