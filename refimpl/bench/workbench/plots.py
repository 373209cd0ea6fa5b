"""The pictures of `bench recall`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from refimpl.bench.tools.reports import save_plot
from refimpl.bench.workbench.arms import FULL
from refimpl.bench.workbench.intervals import wilson
from refimpl.bench.workbench.report import by_condition
from refimpl.bench.workbench.results import Results
from refimpl.bench.workbench.trials import Outcome

DEPTH_BINS = 4


def draw(results: Results, folder: Path) -> None:
    """Of the facts, or, in a run without any, of whatever else was planted."""
    for condition, policies in by_condition(results).items():
        tasks = {outcome.task for outcome in policies[FULL]}
        task = next((task for task in ("fact", "decoy", "copy", "instructed") if task in tasks), None)
        if task is None:
            continue
        planted = {
            name: sorted((one for one in outcomes if one.task == task), key=lambda one: one.depth or 0)
            for name, outcomes in policies.items()
        }
        for kind, figure in {"depth": by_depth(planted), "residency": residency(planted)}.items():
            figure.suptitle(f"{Path(results.about['model']).name}, {condition}: {task} trials", fontsize=10)
            others = condition.others.replace(", ", "-").replace(" ", "")
            name = f"{kind}-{condition.length}-{condition.pool}-{condition.kv}{others}.png"
            save_plot(figure, folder / name, dpi=100)


def by_depth(policies: dict[str, list[Outcome]]) -> Figure:
    """Outcomes in the order of depth, cut into bins of equal count."""
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    for index, (name, outcomes) in enumerate(policies.items()):
        bins = np.array_split([(one.depth or 0, one.score) for one in outcomes], min(DEPTH_BINS, len(outcomes)))
        depths = np.array([part[:, 0].mean() for part in bins]) + 0.012 * (index - len(policies) / 2)  # side by side
        share, low, high = np.array([wilson(part[:, 1].tolist()) for part in bins]).T
        colour = "black" if name == FULL else f"C{index - 1}"
        axes.plot(depths, share, "o-", color=colour, label=Path(name).name, markersize=4)
        axes.vlines(depths, low, high, color=colour, alpha=0.35)
    axes.set(xlabel="depth in the text (0 is its start)", ylabel="share right, 95% interval", ylim=(-0.04, 1.04))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def residency(policies: dict[str, list[Outcome]]) -> Figure:
    """A row for each trial. A policy that works has its resident chunks on the diagonal, where the answers are."""
    pooled = {name: outcomes for name, outcomes in policies.items() if name != FULL}
    chunks = 1 + max(max(outcome.resident) for outcomes in pooled.values() for outcome in outcomes)
    figure = Figure((2 * len(pooled) + 0.5, 2.9), layout="constrained")
    panels = figure.subplots(1, len(pooled), sharey=True, squeeze=False)[0]
    for axes, (name, outcomes) in zip(panels, pooled.items(), strict=True):
        picture = np.ones((len(outcomes), chunks, 3))
        for row, outcome in zip(picture, outcomes, strict=True):
            row[outcome.resident] = 0.7
            for chunk in outcome.source:
                row[chunk] = (0.0, 0.25, 0.75) if chunk in outcome.resident else (1.0, 0.4, 0.0)
        axes.imshow(picture, aspect="auto", interpolation="nearest")
        axes.set_title(Path(name).name, fontsize=10)
    panels[0].set_ylabel("trial, by depth")
    figure.supxlabel("chunk (grey: resident; blue: the answer, resident; orange: the answer, on the host)", fontsize=9)
    return figure
