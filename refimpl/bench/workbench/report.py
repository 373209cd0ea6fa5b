"""The tables of `bench recall`: one set for each length, KV format and pool, with the seeds taken together."""

from collections import defaultdict
from statistics import mean, median
from typing import NamedTuple

from refimpl.bench.workbench.arms import FULL
from refimpl.bench.workbench.intervals import bootstrap, wilson
from refimpl.bench.workbench.results import Arm, Results
from refimpl.bench.workbench.texts import COPY_SCORED, PASSAGE
from refimpl.bench.workbench.trials import Outcome
from refimpl.support.display import table

TITLES = {
    "fact": "facts",
    "decoy": "facts among decoys",
    "copy": "copy probe, tokens",
    "short": "a short question",
    "instructed": "instructions follow",
    "instructed-unknown": "the same, start unknown",
    "question-first": "the question comes first",
    "list-all": "one reply lists all facts",
    "numbered": "a numbered list, items",
    "recite": "a recitation, tokens",
    "multi-key": "multi-key",
    "multi-value": "multi-value, values",
    "variables": "variable tracking, names",
}
LEGEND = """\
[low, high] is a 95% interval over trials: Wilson's, or for prose a bootstrap.
same reply: as the full cache's, to the letter.
evicted: the answer was out of the pool before the question. recalled: it was in when the answer began.
moved: chunks paged in or out per question, the mean. rescoring: the median, per question."""


class Condition(NamedTuple):
    """What the rows of a table have in common."""

    length: int
    kv: str
    pool: int
    others: str  # those of tau, chunk and tail that are not the defaults

    @classmethod
    def of(cls, arm: Arm) -> "Condition":
        changed = [name for name in ("tau", "chunk", "tail") if getattr(arm, name) != Arm._field_defaults[name]]
        return cls(arm.length, arm.kv, arm.pool or 0, "".join(f", {name} {getattr(arm, name)}" for name in changed))

    def __str__(self) -> str:
        texts = f"{self.length:,} tokens" if self.length else "your questions"
        return f"{texts}, pool {self.pool:,}, {self.kv}{self.others}"


def by_condition(results: Results) -> dict[Condition, dict[str, list[Outcome]]]:
    """Each policy's outcomes, after those of the full cache on the same texts."""
    conditions = dict.fromkeys(Condition.of(arm) for arm in results.outcomes if arm.pool)
    grouped: dict[Condition, dict[str, list[Outcome]]] = {condition: defaultdict(list) for condition in conditions}
    for condition, policies in grouped.items():
        for arm, outcomes in results.outcomes.items():
            if Condition.of(arm) in (condition, condition._replace(pool=0, others="")):
                policies[arm.policy + ", exact" * arm.exact] += outcomes
    return grouped


def report(results: Results) -> str:
    about = results.about
    filler = f", with {about['filler']} as filler" if about["filler"] else ""
    parts = [f"{about['model']}{filler}, on {about['machine']}"]
    for condition, policies in by_condition(results).items():
        parts.append(f"== {condition} ==")
        for task in [*TITLES, "prose", "questions"]:
            rows = {name: [one for one in outcomes if one.task == task] for name, outcomes in policies.items()}
            if rows[FULL]:
                own_table = {"prose": _prose_table, "questions": _questions_table}.get(task)
                parts.append(own_table(rows) if own_table else _recall_table(task, rows))
    return "\n\n".join([*parts, LEGEND])


def _recall_table(task: str, policies: dict[str, list[Outcome]]) -> str:
    each = COPY_SCORED if task == "copy" else policies[FULL][0].items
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
                "-" if task == "copy" else _agreement(outcomes, policies[FULL]),
                f"{sum(outcome.evicted for outcome in outcomes)}/{count}",
                f"{sum(outcome.recalled for outcome in outcomes)}/{count}",
                *_costs(outcomes),
            ]
        )
    header = [TITLES[task], "right", "share", "of full", "same reply", "evicted", "recalled", "moved", "rescoring"]
    text = table(header, rows)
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


def _questions_table(policies: dict[str, list[Outcome]]) -> str:
    rows = [
        [
            name,
            wilson([outcome.score for outcome in outcomes]).show(".0%"),
            bootstrap([outcome.f1 or 0.0 for outcome in outcomes]).show(".2f"),
            _agreement(outcomes, policies[FULL]),
            *_costs(outcomes),
        ]
        for name, outcomes in policies.items()
    ]
    return table([f"{len(policies[FULL])} questions", "exact match", "F1", "same reply", "moved", "rescoring"], rows)


def _agreement(outcomes: list[Outcome], full: list[Outcome]) -> str:
    return f"{sum(own.reply == other.reply for own, other in zip(outcomes, full, strict=True))}/{len(full)}"


def _costs(outcomes: list[Outcome]) -> list[str]:
    seconds = median(outcome.rescoring_seconds for outcome in outcomes)
    return [f"{mean(outcome.moved for outcome in outcomes):.1f}", f"{1000 * seconds:,.0f} ms"]
