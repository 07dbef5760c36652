"""Write the table and the chart of docs/measurements.md from what `benchmarks.throughput` has stored."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measuring import RESULTS

PAGE = Path(__file__).parents[1] / "docs" / "measurements.md"
CHART = PAGE.with_name("throughput.svg")
NAMES = {"trainer": "`Trainer`", "ddp": "plain loop", "pipeline": "plain script", "tensor": "plain script"}
MODES = {"eager": "eager", "default": "compiled", "reduce-overhead": "compiled, CUDA graphs"}
COLOURS = {"raytrain": "#1f6feb", "trainer": "#d29922"}
_GENERATED = re.compile(r"(?<=<!-- benchmarks.report -->\n).*(?=<!-- end -->)", re.DOTALL)


def machines() -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in sorted(RESULTS.glob("*.json"))]


def title(machine: dict[str, Any]) -> str:
    first = next(iter(machine["workloads"].values()))
    workers = f"{first['workers']} worker{'s' * (first['workers'] > 1)}"
    return f"{machine['machine']}, {workers}, {first['precision']}, torch {machine['torch'].partition('+')[0]}"


def table(machine: dict[str, Any]) -> Iterator[str]:
    yield f"**{title(machine)}**\n"
    yield "| Workload | Run by | Tokens/s | Range | Runs | raytrain's speed-up | Of the matrix rate | Peak MB |"
    yield "|---|---|--:|--:|--:|--:|--:|--:|"
    for workload, race in machine["workloads"].items():
        ours = median(race["contenders"]["raytrain"]["tokens_per_s"])
        for name, taken in race["contenders"].items():
            rates, is_ours = taken["tokens_per_s"], name == "raytrain"
            cells = [
                f"`{workload}`" * is_ours,
                "**raytrain**" if is_ours else f"{NAMES[name]}, {MODES[taken['mode']]}",
                f"{median(rates):,.0f}",
                f"{min(rates):,} to {max(rates):,}",
                str(len(rates)),
                "" if is_ours else f"{ours / median(rates):.2f}",
                f"{median(rates) * race['flops_per_token'] / race['matrix_flops']:.0%}",
                f"{median(taken['peak_bytes']) / 1e6:,.0f}",
            ]
            yield f"| {' | '.join(cells)} |"
    yield ""


def page() -> str:
    tables = "\n".join(line for machine in machines() for line in table(machine))
    return _GENERATED.sub(lambda _: tables + "\n", PAGE.read_text())


def draw_chart() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(6.5 * len(machines()), 4.2), layout="constrained")
    for axes, machine in zip(figure.subplots(ncols=len(machines()), squeeze=False)[0], machines(), strict=True):
        place, labels = 0.0, {}
        for workload, race in machine["workloads"].items():
            ours = median(race["contenders"]["raytrain"]["tokens_per_s"])
            for name, taken in race["contenders"].items():
                shares = [rate / ours for rate in taken["tokens_per_s"]]
                spread = [[median(shares) - min(shares)], [max(shares) - median(shares)]]
                axes.barh(place, median(shares), xerr=spread, color=COLOURS.get(name, "#8b949e"))
                labels[place] = f"{workload}: {NAMES.get(name, name).strip('`')}"
                place -= 1
            place -= 0.6
        axes.set_yticks(list(labels), list(labels.values()))
        axes.set(title=title(machine), xlabel="speed against raytrain (median and range)")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    PAGE.write_text(page())
    draw_chart()
