"""`check_pager` fails wrong pagers, and says which call was wrong."""

import math

import pytest

from refimpl.conformance import BrokenRule, check_pager
from refimpl.paging.page_table import PageTable


class KeepsSkippedScores(PageTable):
    def reselect(self, scores):
        self.scores = {chunk: scores[chunk] for chunk in self.unprotected()}
        return super().reselect(scores)


class NanIsMinusInfinity(PageTable):
    def reselect(self, scores):
        return super().reselect([-math.inf if math.isnan(score) else score for score in scores])


class InclusivePins(PageTable):
    def pin(self, start, stop):
        return super().pin(start, stop + 1)


class NoSinksBeyondTheFirst(PageTable):
    def is_protected(self, chunk):
        return super().is_protected(chunk) and not (
            chunk == 1 < self.sinks and self.newest > 3 and chunk not in self.pinned
        )


@pytest.mark.parametrize(
    ("kind", "rule", "call"),
    [
        (KeepsSkippedScores, "victim", "append(8) -> [('page_out', 2, 2)"),
        (NanIsMinusInfinity, "reselect", "reselect([0.0, 5.0, nan, -inf"),
        (InclusivePins, "pin", "pin(4, 8) raised"),
        (NoSinksBeyondTheFirst, "protected", ""),
    ],
)
def test_a_wrong_pager_fails(kind, rule, call):
    with pytest.raises(BrokenRule) as raised:
        check_pager(kind)
    assert raised.value.rule == rule and f"line {raised.value.line}: {call}" in raised.value.__notes__[0]
