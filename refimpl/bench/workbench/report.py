"""The tables of `bench recall`: one set for each length, KV format and pool, with the seeds taken together."""

from collections import defaultdict
from statistics import mean, median
from typing import NamedTuple

from refimpl.bench.workbench.arms import FULL
from refimpl.bench.workbench.intervals import bootstrap, wilson
from refimpl.bench.workbench.results import Results
from refimpl.bench.workbench.texts import COPY_SCORED, PASSAGE
from refimpl.bench.workbench.trials import Outcome
from refimpl.display import table

TITLES = {"fact": "facts", "decoy": "facts among decoys", "copy": "copy probe, tokens"}
LEGEND = """\
[low, high] is a 95% interval over trials: Wilson's, or for prose a bootstrap.
evicted: the answer was out of the pool before the question. recalled: it was in when the answer began.
moved: chunks paged in or out per question, the mean. rescoring: the median, per question."""


class Condition(NamedTuple):
    length: int
    kv: str
    pool: int

    def __str__(self) -> str:
        return f"{self.length:,} tokens, pool {self.pool:,}, {self.kv}"


def by_condition(results: Results) -> dict[Condition, dict[str, list[Outcome]]]:
    """Each policy's outcomes, after those of the full cache on the same texts."""
    conditions = dict.fromkeys(Condition(arm.length, arm.kv, arm.pool) for arm in results.outcomes if arm.pool)
    grouped: dict[Condition, dict[str, list[Outcome]]] = {condition: defaultdict(list) for condition in conditions}
    for condition, policies in grouped.items():
        for arm, outcomes in results.outcomes.items():
            if (arm.length, arm.kv) == (condition.length, condition.kv) and arm.pool in (None, condition.pool):
                policies[arm.policy] += outcomes
    return grouped


def report(results: Results) -> str:
    about = results.about
    parts = [f"{about['model']}, with {about['filler']} as filler, on {about['machine']}"]
    for condition, policies in by_condition(results).items():
        parts.append(f"== {condition} ==")
        for task in [*TITLES, "prose"]:
            rows = {name: [one for one in outcomes if one.task == task] for name, outcomes in policies.items()}
            if rows[FULL]:
                parts.append(_prose_table(rows) if task == "prose" else _recall_table(task, rows))
    return "\n\n".join([*parts, LEGEND])


def _recall_table(task: str, policies: dict[str, list[Outcome]]) -> str:
    each = COPY_SCORED if task == "copy" else 1
    full = sum(outcome.score for outcome in policies[FULL])
    rows = []
    for name, outcomes in policies.items():
        scores, count = [outcome.score for outcome in outcomes], len(outcomes)
        rows.append(
            [
                name,
                f"{round(each * sum(scores))}/{each * count}",
                wilson(scores).show(".0%"),
                f"{sum(scores) / full:.0%}" if full else "-",
                f"{sum(outcome.evicted for outcome in outcomes)}/{count}",
                f"{sum(outcome.recalled for outcome in outcomes)}/{count}",
                *_costs(outcomes),
            ]
        )
    text = table([TITLES[task], "right", "share", "of full", "evicted", "recalled", "moved", "rescoring"], rows)
    return text if full else f"{text}\nThe full cache got none right, so only `recalled` says anything of a policy."


def _prose_table(policies: dict[str, list[Outcome]]) -> str:
    rows = [
        [
            name,
            str(PASSAGE * len(outcomes)),
            bootstrap([outcome.divergence for outcome in outcomes if outcome.divergence is not None]).show(".3f"),
            bootstrap([outcome.score for outcome in outcomes]).show(".1%"),
            *_costs(outcomes),
        ]
        for name, outcomes in policies.items()
    ]
    return table(["plain prose", "tokens", "KL from full, nats", "same top token", "moved", "rescoring"], rows)


def _costs(outcomes: list[Outcome]) -> list[str]:
    seconds = median(outcome.rescoring_seconds for outcome in outcomes)
    return [f"{mean(outcome.moved for outcome in outcomes):.1f}", f"{1000 * seconds:,.0f} ms"]
