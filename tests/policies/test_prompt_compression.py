"""Which pieces of a prompt are kept."""

import numpy as np
import pytest
from scripts import assert_close, random_ids
from tiny_checkpoints import tiny_model

from refimpl import KVFlashError
from refimpl.policies import compression
from refimpl.policies.compression import SPAN, choose_spans, compress_prompt
from refimpl.policies.drafter.importance import token_importance
from refimpl.sequence import Sequence, settings_for


def unlike(pieces):
    return list(range(pieces * SPAN))


def test_the_ends_stay_and_the_best_pieces_fill_the_quota():
    scores = np.zeros(100)
    scores[[40, 50, 60]], scores[75] = [3, 2, 1], np.nan
    assert choose_spans(unlike(100), scores, 34) == {*range(8), 40, 50, *range(76, 100)}
    assert choose_spans(unlike(100), scores, 36) == {*range(8), 40, 50, 60, 74, *range(76, 100)}  # the newer of ties


@pytest.mark.parametrize(("quota", "ends"), [(1, {0, 99}), (4, {0, 97, 98, 99}), (9, {0, 1, *range(94, 100)})])
def test_a_small_quota_still_picks_a_piece_by_score(quota, ends):
    assert choose_spans(unlike(100), -abs(np.arange(100.0) - 50), quota) == ends | {50}


def test_a_last_piece_of_one_token_is_not_all_that_is_left_of_the_question():
    assert {98, 99} <= choose_spans(unlike(100)[: 1 - SPAN], -np.arange(100.0), 1)


@pytest.mark.parametrize(("uses", "echoed"), [(1, True), (8, True), (9, False)])
def test_a_rare_phrase_of_the_ending_keeps_the_pieces_around_its_earlier_uses(uses, echoed):
    ids = unlike(100)
    for start in [*range(30 * SPAN, 30 * SPAN + 4 * uses, 4), len(ids) - 50]:
        ids[start : start + 4] = [-1, -2, -3, -4]
    kept = choose_spans(ids, np.arange(100.0), 1) - {0, 98, 99}
    assert kept == (set(range(28, 33)) if echoed else set())


def test_survivors_keep_their_order_and_the_last_queries_may_straddle_a_batch(monkeypatch):
    model, ids, seen = tiny_model("llama"), random_ids(10 * 64 + 3), []
    monkeypatch.setattr(compression, "choose_spans", lambda *given: seen.append(given) or choose_spans(*given))
    kept = compress_prompt(ids, model, model, 0.4)

    in_one_batch = Sequence(model, settings_for(model, None, None, 1024, chunk=1024))
    in_one_batch.run(ids)
    importance = token_importance(in_one_batch)
    expected = np.array([importance[start : start + SPAN].mean() for start in range(0, len(ids), SPAN)])
    ((_, scores, quota),) = seen
    assert_close(scores, expected)
    best = 1 + int(expected[1:15].argmax())
    assert quota == 8 and kept == ids[:SPAN] + ids[best * SPAN : (best + 1) * SPAN] + ids[15 * SPAN :]


def test_short_prompts_and_a_ratio_of_one_pass_unchanged():
    model = tiny_model("llama")
    for ids, ratio in [([], 0.1), (random_ids(8), 0.1), (random_ids(50), 0.1), (random_ids(500), 1)]:
        assert compress_prompt(ids, model, model, ratio) == ids


@pytest.mark.parametrize("ratio", [0, -0.5, 1.5, float("nan"), "half", True, None])
def test_a_bad_ratio_is_refused(ratio):
    with pytest.raises(KVFlashError, match="above 0 and at most 1"):
        compress_prompt([1, 2], tiny_model("llama"), tiny_model("llama"), ratio)


def test_a_prompt_beyond_the_drafters_limit_is_refused():
    with pytest.raises(KVFlashError, match="reads at most 8,192"):
        compress_prompt([1] * 9000, tiny_model("llama"), tiny_model("qwen3"), 0.1)
