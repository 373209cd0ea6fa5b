"""The pictures of `bench context` and `bench kernels`, each drawn from that benchmark's figures."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

GIB = 1 << 30


def _context(figures: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    kind = f"random {figures['weights']}" if figures.get("weights") else "random"
    figure.suptitle(f"{Path(figures['model']).name}, {kind} weights, {figures['kv']}, on {figures['device']}")
    decoding, prefill, device, host = panels = figure.subplots(2, 2, sharex=True).flat.copy()
    for full, points in [(False, figures["pool"]), (True, figures["full"])]:
        if not points:
            continue
        lengths, name = [point["length"] for point in points], "full cache" if full else f"pool {figures['slots']:,}"
        style: dict[str, Any] = {"marker": "s", "color": "0.4", "linestyle": "--"} if full else {"marker": "o"}
        for policy in points[0]["decoding"]:
            speeds = [point["decoding"][policy]["tokens_per_second"] for point in points]
            decoding.plot(lengths, speeds, label=name if full else f"{name}, {policy}", **style)
        prefill.plot(lengths, [point["prefill"] for point in points], label=name, **style)
        device.plot(lengths, [point["device_bytes"] / GIB for point in points], label=name, **style)
        host.plot(lengths, [point["host_bytes"] / GIB for point in points], label=name, **style)
    titles = ["decoding, tokens/s", "prefill, tokens/s", "device memory beyond the weights, GiB", "host store, GiB"]
    ticks = [point["length"] for point in figures["pool"]]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_xscale("log", base=2)
        panel.set_xticks(ticks, [f"{tick // 1024}K" if tick % 1024 == 0 else str(tick) for tick in ticks])
        panel.set(title=title, ylim=(0, 1.1 * panel.get_ylim()[1]))
        panel.minorticks_off()
        panel.legend()
    figure.supxlabel("tokens in the context")
    return figure


def _kernels(figures: dict[str, Any]) -> Figure:
    heights = [len(ladder["rungs"]) + 1 for ladder in figures["ladders"]]
    figure = Figure(figsize=(9, 0.42 * sum(heights) + 1), layout="constrained")
    figure.suptitle(f"Kernel ladders on {figures['card']}")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False).flat
    times = [rung["microseconds"] for ladder in figures["ladders"] for rung in ladder["rungs"]]
    for panel, ladder in zip(panels, figures["ladders"], strict=True):
        names = [rung["name"].removeprefix("rung").replace("_", " ") for rung in ladder["rungs"]]
        bars = panel.barh(names, [rung["microseconds"] for rung in ladder["rungs"]], log=True)
        panel.bar_label(bars, fmt="{:,.1f}", padding=4, bbox={"color": "white", "pad": 0.5})
        panel.axvline(ladder["torch"], color="C1", label=f"PyTorch, {ladder['torch']:,.1f}")
        panel.axvline(ladder["floor"], color="0.3", linestyle=":", label=f"memory's floor, {ladder['floor']:,.1f}")
        panel.set(title=ladder["title"], xlim=(1, 8 * max(times)))
        panel.invert_yaxis()
        panel.legend(loc="lower right")
    figure.supxlabel("microseconds")
    return figure


PLOTS = {"context": _context, "kernels": _kernels}
