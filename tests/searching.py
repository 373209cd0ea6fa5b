"""Running a property over models, pools and scripts, and making sure that its draws really searched."""

import inspect
import zlib
from collections import Counter
from typing import Any, NamedTuple

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption
from scripts import FORMATS, Witness, pools, scripts

MOST_DISCARDED = 0.15
TALLIES = []  # for `--tally`


class Subjects(NamedTuple):
    """The models that a property runs on."""

    names: list[str]
    load: Any  # (name, KV format) -> a model
    formats: list[str]
    share: float  # of the property's draws


def is_seeded():
    return settings().derandomize


def own_draws(name):
    """A seeded profile derives its seed from a function's source, and tests that share one would draw alike."""
    return seed(zlib.crc32(name.encode())) if is_seeded() else lambda test: test


def check_tally(name, tally, draws, least):
    """`tally` has how many draws did each deed, and `least` the shares that they must reach."""
    TALLIES.append(f"{name}: {dict(tally)}")
    if not is_seeded():
        return  # a random run may be unlucky
    assert tally["draws"] >= draws, f"only {tally['draws']} of {draws} draws ran"
    assert tally["discarded"] <= 1 + MOST_DISCARDED * draws, f"{tally['discarded']} draws were discarded"
    rare = {deed: tally[deed] for deed, share in least.items() if tally[deed] < int(share * draws)}
    assert not rare, f"too few of {draws} draws did these: {rare}"


def guarantee(draws, formats=(*FORMATS, "tq3_0", *FORMATS), least=None, **strategies):
    """Makes a test of a function that takes any of `model`, `pool`, `script`, `witness`, `tmp_path` and `monkeypatch`,
    and the `strategies`. A format is drawn as often as it is listed. Only draws count towards `least`.
    """

    def decorate(body):
        def test(subjects, tmp_path, monkeypatch, request):
            tally, count = Counter(), max(int(draws * subjects.share), 8)
            kinds = [kv for kv in formats if kv in subjects.formats]
            cases = pools(kinds).flatmap(lambda pool: st.tuples(st.just(pool), scripts(pool)))

            @own_draws(request.node.name)
            @settings(max_examples=count)
            @given(st.sampled_from(subjects.names), cases, st.fixed_dictionaries(strategies))
            def search(name, case, drawn):
                (pool, script), witness = case, Witness()
                offered = {"model": subjects.load(name, pool["kv"]), "pool": pool, "script": script, "witness": witness}
                offered |= {"tmp_path": tmp_path, "monkeypatch": monkeypatch} | drawn
                try:
                    body(**{name: offered[name] for name in inspect.signature(body).parameters})
                except UnsatisfiedAssumption:
                    tally["discarded"] += 1
                    raise
                tally.update(["draws", pool["kv"], *(+witness.seen), *["default sizes"] * (pool["chunk"] == 64)])

            search()
            wanted = {"eviction": 0.9, "recall": 0.25, "rewind": 0.25} | (least or {})
            if count >= 200:  # Hypothesis draws in runs of near relatives, so only many draws reach every corner
                wanted |= dict.fromkeys(kinds, 0.01)
            else:
                wanted = {deed: share / 2 for deed, share in wanted.items() if count >= 30 or deed == "eviction"}
            check_tally(request.node.name, tally, count, wanted)

        test.__name__, test.__doc__, test.__module__ = body.__name__, body.__doc__, body.__module__
        if draws < 100:  # for the minor properties, only the slow tests take the checkpoints
            kinds = ["stand-ins", pytest.param("all checkpoints", marks=pytest.mark.slow)]
            test = pytest.mark.parametrize("subjects", kinds, indirect=True)(test)
        return pytest.mark.hypothesis(test)

    return decorate
