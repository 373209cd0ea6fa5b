"""What only trained weights can show."""

import random

import pytest
from tiny_checkpoints import SMOLLM

from refimpl import Context, load_model, load_proposer
from refimpl.app.cli.main import main
from refimpl.bench.facts import draw_facts, story

pytestmark = pytest.mark.real_model


def test_the_demo(capsys):
    assert main(["demo", "--device", "cpu"]) == 0
    verdicts = [line for line in capsys.readouterr().out.splitlines() if line.endswith(("FOUND", "MISSED"))]
    pooled = ["exact (the default): FOUND", "policy lru: MISSED", "policy scan: FOUND"]
    assert verdicts == ["full cache: FOUND", *(f"pool 768, {each}" for each in pooled)]


def test_a_fact_that_was_on_the_host_is_recalled_after_loading(tmp_path):
    model, (fact,), paragraphs = load_model(SMOLLM), draw_facts(random.Random(1)), story()[:16]
    ids = fact.prompt(model.tokenizer, "\n\n".join([*paragraphs[:3], fact.sentence, *paragraphs[3:]]))
    context = Context(model, 512, "scan")
    context.feed(ids[:-40])
    resident = [ids[64 * chunk : 64 * chunk + 64] for chunk in context.resident_chunks()]
    assert not any(fact.found_in(model.tokenizer.decode(chunk)) for chunk in resident)
    context.save(tmp_path / "snapshot")

    loaded = Context.load(tmp_path / "snapshot", model)
    loaded.feed(ids[-40:], lookahead=True)
    assert fact.found_in(model.tokenizer.decode(list(loaded.generate(8))))


def test_prompt_lookup_speeds_through_a_copy_with_the_same_tokens():
    model, paragraphs = load_model(SMOLLM), story()
    ids = model.tokenizer.encode("\n\n".join([*paragraphs[:8], paragraphs[6], paragraphs[7][:40]]))
    plain, fast = (
        Context(model, 512, "scan"),
        Context(model, 512, "scan", proposer=load_proposer("ngram", model), gate=None),
    )
    for context in (plain, fast):
        context.feed(ids, lookahead=True)
    assert list(fast.generate(70)) == list(plain.generate(70))
    assert fast.resident_chunks() == plain.resident_chunks() and fast.stats.tokens_per_round > 4
