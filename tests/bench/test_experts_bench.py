"""`kvflash bench experts` on a tiny mixture. No test looks at how long anything took."""

import json
from itertools import count

import numpy as np
import pytest
from tiny_checkpoints import tiny

from refimpl import ops
from refimpl.app.planning.memory_plan import MemoryPlan
from refimpl.bench.tools import gpu
from refimpl.bench.tools.rigged_routing import RiggedRouting
from refimpl.device import CpuDevice
from refimpl.models.expert_placement import MARGIN, ExpertLayer, MixtureOnGpu
from refimpl.models.load import survey_model
from refimpl.ops import Ops

pytestmark = pytest.mark.slow

MODEL = tiny("qwen3_5_moe")
SIZES = {"pool": 512, "kv": "q8_0", "max_ctx": 2112}
SMALL = ["bench", "experts", MODEL, "--pool", 512, "--max-ctx", 2112, "--new-tokens", 5]


class StandIn(CpuDevice):
    """The CPU as a GPU of 8 GiB. It notes the bytes that each decoding step reads from cold experts."""

    name = "cuda"

    def __init__(self):
        self.ops, self.cold_bytes = Ops(), []
        self.ops.fetch_experts = self.fetch_experts

    def free_memory(self):
        return 8 << 30

    def fetch_experts(self, chosen, homes, hot, cold, parts):
        if len(chosen) == 1:
            self.cold_bytes.append(cold[homes[chosen][homes[chosen] >= len(hot)] - len(hot)].nbytes)
        ops.fetch_experts(chosen, homes, hot, cold, parts)


@pytest.fixture
def stand_in(monkeypatch):
    device, counts = StandIn(), count()
    for module in ("refimpl.models.load", "refimpl.bench.engine.experts"):
        monkeypatch.setattr(f"{module}.open_device", lambda *_: device)
    monkeypatch.setattr(gpu, "host_copy_rate", lambda _: 50e9)
    monkeypatch.setattr(gpu, "used_memory", lambda: next(counts))
    monkeypatch.setattr(gpu, "release_cached_memory", lambda _: None)
    return device


def tight_cap():
    """In GiB. Beside the full cache there is room for one token's experts, and no more."""
    mixture = MixtureOnGpu.of(survey_model(MODEL)[1], 0)
    least = max(each.number * each.size for each in mixture.layers) + sum(e.top_k * e.size for e in mixture.layers)
    reserve = max(MemoryPlan(MODEL, 1 << 30, **SIZES | {"pool": pool}).reserve for pool in (512, "full"))
    return (mixture.core + MARGIN + reserve + least) / 2**30


def test_the_cold_bytes_that_it_reports_are_those_that_were_fetched(kvflash, stand_in):
    status, out, _ = kvflash(*SMALL, "--caps", tight_cap(), "--skews", 1, "--json")
    all_hot, *capped = json.loads(out)["runs"]
    assert status == 0 and (all_hot["hot_share"], all_hot["cold_bytes_per_step"]) == (1, 0)
    assert [run["pool"] for run in capped] == [512, None]
    (cold,) = [run for run in capped if run["hot_share"] < 1]
    by_step = np.reshape(stand_in.cold_bytes, (3 + 5, -1)).sum(axis=1)
    assert 0 < cold["cold_bytes_per_step"] == by_step[3:].mean()


@pytest.mark.gpu
def test_it_runs_on_a_gpu(kvflash):
    status, out, _ = kvflash(*SMALL, "--caps", tight_cap())
    assert status == 0 and out.count("\npool") == 4 and out.count("\nfull") == 2


def test_the_report_has_a_row_for_each_run(kvflash, stand_in):
    status, out, _ = kvflash(*SMALL, "--caps", tight_cap(), "--skews", 0)
    assert status == 0 and [row.split()[0] for row in out.splitlines()[2:5]] == ["pool", "pool", "full"]


@pytest.mark.parametrize("skew", [0, 1, 2])
def test_a_tokens_first_choice_follows_the_skew_and_none_is_repeated(skew):
    chosen = RiggedRouting([ExpertLayer(6, 3, 1)] * 2, skew, 1).draw(20_000)
    weights = np.arange(1.0, 7) ** -skew
    for layer in chosen:
        shares = np.sort(np.bincount(layer[:, 0]))[::-1] / len(layer)
        assert np.allclose(shares, weights / weights.sum(), atol=0.015) and np.diff(np.sort(layer)).all()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([MODEL, "--caps", "0.5"], "for experts"),
        ([MODEL, "--caps", "nan"], "--caps must be"),
        ([MODEL, "--skews", "-1"], "--skews from"),
        ([MODEL, "--pool", "0"], "--pool must be"),
        ([MODEL, "--pool", "512", "--max-ctx", "1000"], "raise --max-ctx"),
        ([tiny("llama")], "has no experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nonsense_is_refused_before_it_looks_for_a_gpu(kvflash, arguments, words):
    status, _, err = kvflash("bench", "experts", *arguments)
    assert status == 2 and words in err
