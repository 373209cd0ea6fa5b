"""`kvflash bench context`, on a tiny model. No test looks at how long anything took."""

import json

import pytest
from tiny_checkpoints import tiny

from refimpl.app.cli.main import main
from refimpl.models.load import survey_model

pytestmark = pytest.mark.slow

MODEL = tiny("qwen3_5_moe")
SMALL = ["bench", "context", MODEL, "--pool", "448", "--batch", "2", "--new-tokens", "1"]


def test_it_really_grows_pages_and_rescores(device, tmp_path, capsys):
    flags = ["--device", device, "--lengths", "600", "1100", "--policies", "lru", "scan", "--out", str(tmp_path)]
    assert not main([*SMALL, *flags])
    figures = json.loads((tmp_path / "context.json").read_text())
    short, long = figures["pool"]
    assert 0 < short["host_bytes"] < long["host_bytes"] and figures["full"][-1]["host_bytes"] == 0
    assert {name: each["reselects"] for name, each in long["decoding"].items()} == {"lru": 0, "scan": 1}
    assert (tmp_path / "context.png").read_bytes().startswith(b"\x89PNG") and "1,100" in capsys.readouterr().out


def test_it_times_quantised_weights(device, capsys):
    flags = ["--device", device, "--lengths", "600", "--policies", "lru", "--no-full", "--weights", "q4_k_m", "--json"]
    assert not main([*SMALL, *flags])
    figures, (model, plain) = json.loads(capsys.readouterr().out), survey_model(MODEL)
    assert figures["pool"][0]["length"] == 600 and figures["weight_bytes"] < plain.loaded_bytes()
    assert figures["operations_per_token"] == plain.bytes_per_token(tied=False) - 2 * model.vocab_size * model.width


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lengths", "1000", "1100"], "apart"),
        (["--lengths", "1000000"], "limit"),
        (["--pool", "100"], "too small"),
        (["--pool", "1048576"], "lower --pool"),
        (["--policies", "newest"], "unknown policy"),
        (["--batch", "0"], "batch must be"),
        (["--out", f"{MODEL}/config.json"], "cannot use"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nonsense_is_refused_before_it_looks_for_a_gpu(flags, words, capsys):
    assert main([*SMALL, "--lengths", "1000", *flags]) == 2
    assert words in capsys.readouterr().err


def test_a_token_reads_only_its_own_experts_and_no_embedding():
    model, survey = survey_model(MODEL)
    matrices = sum(
        2 * shape[0] * shape[1] for shape, _, widens in survey.requests.values() if widens and len(shape) == 2
    )
    chosen = sum(layer.top_k * 3 * 2 * layer.width * layer.inner for layer in survey.expert_layers)
    assert survey.bytes_per_token(tied=False) == matrices + chosen - 2 * model.vocab_size * model.width
