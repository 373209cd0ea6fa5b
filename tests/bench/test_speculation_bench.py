"""`kvflash bench speculation --verify`, on a tiny model. No test looks at how long anything took."""

import json

import pytest
from tiny_checkpoints import tiny

from refimpl.decoding.speculation.verifier import Verifier


@pytest.mark.parametrize(
    ("flags", "keys", "accepted"), [([], [], 8), (["--tree", 22], ["tree: verifying 23 ms"], 8 + 4)]
)
def test_a_round_keeps_some_of_its_guesses(kvflash, device, monkeypatch, flags, keys, accepted):
    kept, accept = [], Verifier.accept
    monkeypatch.setattr(Verifier, "accept", lambda self, token: kept.append(accept(self, token)))
    status, out, _ = kvflash("bench", "speculation", tiny("qwen3_5"), "--verify", "--device", device, "--json", *flags)
    assert status == 0 and {"verifying 16 ms", *keys} <= json.loads(out).keys() and sum(kept) == 15 * accepted


def test_too_large_a_tree_is_refused(kvflash):
    status, _, err = kvflash("bench", "speculation", tiny("qwen3_5"), "--verify", "--tree", 100_000)
    assert status == 2 and "--tree must be" in err
