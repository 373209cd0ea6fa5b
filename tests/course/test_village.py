"""The tiny trained models: what they answer, and that they are the families' real layouts."""

import numpy as np
import pytest

from refimpl import Context, KVFlashError, load_proposer
from refimpl.course.village import NAMES, folder_of, load_trained, riddle
from refimpl.course.village.score import reply


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("count", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_it_finds_facts_in_exact_mode_too_and_loses_them_under_lru(name, count, device):
    model, riddles = load_trained(name, device), [riddle(seed, words=500) for seed in range(count)]
    full, exact, lru = ([reply(model, each, arm) for each in riddles] for arm in ("full cache", "exact", "lru"))
    assert exact == full == [f"{each.deed} ." for each in riddles]
    assert sum(one == other for one, other in zip(lru, full, strict=True)) <= count // 5
    assert sum(path.stat().st_size for path in folder_of(name).iterdir()) < 1e6


@pytest.mark.slow
def test_a_trained_hybrid_recalls_after_a_snapshot_and_under_its_own_drafts(tmp_path):
    model, asked = load_trained("qwen"), riddle(1)
    story, question = map(model.tokenizer.encode, (asked.story, asked.question))
    for options in ({"policy": "scan"}, {"proposer": load_proposer("pool", model)}):
        (context := Context(model, 160, chunk=16, **options)).feed(story)
        assert asked.position // 16 not in context.resident_chunks()
        context.save(tmp_path / "story")
        loaded = Context.load(tmp_path / "story", model, proposer=options.get("proposer"))
        loaded.feed(question + model.tokenizer.encode(asked.opening), lookahead=asked.question_length)
        assert asked.is_answered_by(model.tokenizer.decode(list(loaded.generate(3))))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_transformers_gives_the_same_logits(name):
    import torch
    from transformers import AutoModelForCausalLM

    model = load_trained(name)
    ids = model.tokenizer.encode(riddle(0, words=150).prompt)
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder_of(name), dtype=torch.float32)(torch.tensor([ids])).logits
    assert np.abs(Context(model).feed(ids, all_logits=True) - theirs[0].numpy()).max() < 1e-3


@pytest.mark.slow
def test_the_training_script_lowers_the_loss_and_writes_a_model_that_loads(tmp_path, monkeypatch):
    import random

    from refimpl import load_model
    from refimpl.course.village import train

    for name, value in {"MOST_STEPS": 30, "LAST_STEPS": 1, "TOKENS_PER_STEP": 256}.items():
        monkeypatch.setattr(train, name, value)
    stories, trained = [train.story(random.Random(seed), 64, 0.0) for seed in range(4)], train.train("laguna")
    before, after = (train.loss_and_accuracy(each, stories)[0].item() for each in (train.untrained("laguna"), trained))
    train.save(trained, tmp_path)
    assert after < before - 0.3 and load_model(tmp_path).tokenizer.encode("The baker") == [
        train.IDS["the"],
        train.IDS["baker"],
    ]


def test_the_demo_needs_no_download(kvflash):
    status, printed, _ = kvflash("demo", "--tiny", "--device", "cpu")
    verdicts = [line.split()[-1] for line in printed.splitlines() if line.endswith(("FOUND", "MISSED"))]
    assert (status, verdicts) == (0, ["FOUND", "FOUND", "MISSED", "FOUND"])
    with pytest.raises(KVFlashError, match="qwen, gemma, laguna"):
        load_trained("llama")
