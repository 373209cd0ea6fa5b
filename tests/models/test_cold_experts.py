"""Experts in host memory: where they go, that it changes no bit, and the profile that places them."""

import json
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from gguf_tools import golden
from hypothesis import given
from hypothesis import strategies as st
from scripts import EVENTFUL, assert_same_bits, play
from tiny_checkpoints import tiny

from refimpl import Context, ExpertProfile, KVFlashError, load_model
from refimpl.device import CpuDevice
from refimpl.models import layers
from refimpl.models.expert_placement import MARGIN, MIB, ExpertLayer, MixtureOnGpu, Placement
from refimpl.models.host_experts import HostExperts
from refimpl.models.load import survey_model

SAMPLE = Path(__file__).parent / "samples/expert-profile-1.json"
MIXTURES = ["qwen3_5_moe", "laguna", "qwen35moe_quant"]
MIXTURES += [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_moe", "gemma4_moe")]
POOL, SCRIPT = EVENTFUL[0] | {"exact": False}, EVENTFUL[1]


def path_of(name):
    return golden(name) if name.endswith("_quant") else tiny(name)


@pytest.fixture(autouse=True)
def the_cpu_has_memory_of_its_own(monkeypatch):
    monkeypatch.setattr(CpuDevice, "free_memory", lambda self: 8 << 30)


def cap_for(path, share):
    """Room for the experts of one token, and this share of the others, but never for all."""
    mixture = MixtureOnGpu.of(survey_model(path)[1], 0)
    whole = [layer.number * layer.size for layer in mixture.layers]
    least = max(whole) + sum(layer.top_k * layer.size for layer in mixture.layers)
    return mixture.core + MARGIN + least + int(share * (sum(whole) - least - 1))


def profile_of(uses, folder):
    (path := folder / "profile.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"uses": uses}))
    return ExpertProfile.load(path)


def stores(model):
    blocks = [block for layer in model.layers for block in vars(layer).values() if hasattr(block, "experts")]
    return [block.experts.store for block in blocks]


@cache
def all_hot(name, device):
    model = load_model(path_of(name), device, widen=False)
    return model.fingerprint, play(Context(model, **POOL), SCRIPT)


@pytest.mark.parametrize("name", MIXTURES)
def test_placement_changes_no_bit(name, device, monkeypatch):
    """Any experts may be the cold ones. The fixtures have too few layers for a cap to leave much choice."""
    fingerprint, expected = all_hot(name, device)
    shapes, seen = survey_model(path_of(name))[1].expert_layers, set()
    masks = [st.lists(st.booleans(), min_size=shape.number, max_size=shape.number).filter(any) for shape in shapes]

    @given(st.tuples(*masks))
    def check(is_hot):
        placement = Placement([np.array(mask) for mask in is_hot], 0, 0)
        monkeypatch.setattr("refimpl.models.load.place", lambda *_: placement)
        model = load_model(path_of(name), device, widen=False, gpu_memory=1 << 30)
        cold = [len(store.cold) if isinstance(store, HostExperts) else 0 for store in stores(model)]
        assert cold == [mask.count(False) for mask in is_hot] and model.fingerprint == fingerprint
        assert_same_bits(play(Context(model, **POOL), SCRIPT), expected)
        seen.add(tuple(cold))

    check()
    assert len(seen) > 2


@pytest.mark.parametrize("share", [0, 1])
def test_the_device_holds_what_the_cap_allows_and_the_profile_chooses(share, device, tmp_path):
    path, uses = tiny("qwen3_5_moe"), np.random.default_rng(0).permutation(3 * 5).reshape(3, 5)
    cap, profile = cap_for(path, share), profile_of(uses.tolist(), tmp_path)
    model = load_model(path, device, widen=False, gpu_memory=cap + 5, reserve=5, profile=profile)
    held = [store.store for store in stores(model)]
    hot = sum(
        each.hot.nbytes if isinstance(each, HostExperts) else sum(m.nbytes for s in each for m in s) for each in held
    )
    mixture = MixtureOnGpu.of(survey_model(path)[1], cap)
    size = mixture.layers[0].size
    assert 0 <= cap - (mixture.core + MARGIN + 5 * size + hot) < size and model.placement.cold
    for counts, is_hot in zip(uses, model.placement.is_hot, strict=True):
        assert is_hot.all() or counts[is_hot].min() > counts[~is_hot].max()
    assert_same_bits(play(Context(model, **POOL), SCRIPT), all_hot("qwen3_5_moe", device)[1])


def worked_example(gpu):
    return MixtureOnGpu(gpu * MIB, 2000 * MIB, [ExpertLayer(128, 8, 12 * MIB)] * 8)


@pytest.mark.parametrize(
    ("kv", "budget", "cold"), [(64, 12288, 0), (1384, 12288, 0), (1385, 10751, 129), (2048, 10088, 184)]
)
def test_kv_takes_the_place_of_experts(kv, budget, cold):
    """16,384 - 2,000 - 712 - KV, and once any is cold, 1,536 less for a fetched layer."""
    placement = worked_example(16384).place(kv * MIB)
    assert (placement.budget, placement.hot, placement.cold) == (budget * MIB, 1024 - cold, cold)
    assert placement.cold_bytes == cold * 12 * MIB


def test_a_gpu_must_hold_the_experts_of_one_token():
    just_enough = 2712 + 1536 + 64 * 12
    assert [int(layer.sum()) for layer in worked_example(just_enough).place(0).is_hot] == [8] * 8
    with pytest.raises(KVFlashError, match=r"those of one token take 768\.0 MiB; lower the pool, or have 4\.9 GiB"):
        worked_example(just_enough).place(1)


def test_uses_count_for_their_bytes_and_a_small_expert_fills_a_gap():
    sizes, uses = [10, 30, 10], np.array([[9, 4, 0, 1, 0, 0], [9, 99, 60, 11, 0, 0], [1] * 6])
    mixture = MixtureOnGpu(MARGIN + 6 * 30 + 50 + 30, 0, [ExpertLayer(6, 1, size) for size in sizes])
    hot = [np.flatnonzero(layer).tolist() for layer in mixture.place(0, uses).is_hot]
    assert hot == [[0], [1, 2], [0]]
    hot = [np.flatnonzero(layer).tolist() for layer in mixture.place(10, uses).is_hot]
    assert hot == [[0, 1, 3], [1], [0]]


def test_a_profile_counts_the_routers_choices_and_adds_them_to_a_loaded_one(device, monkeypatch, tmp_path):
    ids, call, turn, expected = list(range(40)), layers.Experts.__call__, count(), np.zeros((3, 5), int)

    def spy(self, x, chosen, shares):
        expected[next(turn) % 3] += np.bincount(chosen.ravel().tolist(), minlength=5)
        return call(self, x, chosen, shares)

    monkeypatch.setattr(layers.Experts, "__call__", spy)
    profile = ExpertProfile.load(SAMPLE)
    Context(load_model(tiny("qwen3_5_moe"), device, profile=profile)).feed(ids)
    profile.save(tmp_path / "more.json")
    assert expected.sum() == 3 * 40 * 2
    assert np.array_equal(
        ExpertProfile.load(tmp_path / "more.json").uses, json.loads(SAMPLE.read_text())["uses"] + expected
    )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "other"}, "not an expert profile"),
        *(({"uses": uses}, "equally long lists") for uses in (None, [], [[1], [1, 2]], [[-1]], [[1.5]], [[2**70]])),
        ({"uses": [[1, 2]]}, "of 1 layers of 2 experts, and this model has 3 of 5"),
    ],
)
def test_a_bad_profile_is_refused_by_name(change, complaint, tmp_path):
    (path := tmp_path / "profile.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(KVFlashError, match=complaint):
        load_model(tiny("qwen3_5_moe"), profile=ExpertProfile.load(path))


def test_a_profile_opens_as_an_editor_saves_it(tmp_path):
    (path := tmp_path / "profile.json").write_text(SAMPLE.read_text().replace("[[", "\r\n[["), "utf-16")
    assert np.array_equal(ExpertProfile.load(path).uses, ExpertProfile.load(SAMPLE).uses)


@pytest.mark.parametrize(
    ("family", "options", "complaint"),
    [
        ("laguna", {"gpu_memory": "16GiB"}, "gpu_memory must be a whole number"),
        ("laguna", {"gpu_memory": 4 << 30, "reserve": -1}, "reserve must be a whole number"),
        ("laguna", {"gpu_memory": 1 << 30}, "leaves 0 B for experts"),
        ("laguna", {"profile": "uses.json"}, "ExpertProfile.load reads a file"),
        ("llama", {"gpu_memory": 1 << 30}, "no expert to move"),
        ("llama", {"profile": ExpertProfile()}, "has no experts"),
    ],
)
def test_bad_arguments_are_refused(family, options, complaint):
    with pytest.raises(KVFlashError, match=complaint):
        load_model(tiny(family), **options)


def test_cold_experts_must_fit_the_host(monkeypatch):
    monkeypatch.setattr("refimpl.models.fitting.available_host_memory", lambda: 100)
    with pytest.raises(KVFlashError, match=r"the cold experts take .* and 100 B of host memory"):
        load_model(tiny("qwen3_5_moe"), widen=False, gpu_memory=cap_for(tiny("qwen3_5_moe"), 0), reserve=0)
