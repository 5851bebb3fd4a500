"""Renders the results as Markdown and as a chart."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.results import MissingMetricError, Results
from benchmarks.scenarios import SCENARIOS
from benchmarks.systems import BARE, SYSTEMS, Pgtasks
from benchmarks.targets import TARGETS, Target

CHARTED_METRICS = {
    "drain": "tasks/s",
    "snapshot": "tasks/s",
    "bulk": "tasks/s",
    "latency": "median ms",
}
COLOURS = {system.title: "#2563eb" for system in SYSTEMS if isinstance(system, Pgtasks)}
COLOURS[BARE.title] = "#d4d4d8"
PEER_COLOUR = "#71717a"
MARKER = "<!-- `make bench` writes the rest of this page. -->"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(rows: list[dict[str, str]]) -> str:
    return str(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))


def build_target_row(results: Results, target: Target) -> dict[str, str]:
    row = {"Work": target.title, "Target": f"{target.comparison} {target.bound:g}{target.unit}"}
    try:
        value = target.compute_value(results)
    except MissingMetricError as error:
        return row | {"Measured": "", "Verdict": str(error)}
    verdict = "met" if target.is_met_by(value) else "**missed**"
    return row | {"Measured": format_number(value) + target.unit, "Verdict": verdict}


def format_target_table(results: Results) -> str:
    text = format_table([build_target_row(results, target) for target in TARGETS])
    cases = [case for cases in results.scenarios.values() for case in cases.values()]
    if any(case["scale"] != 1 for case in cases):
        text += "\n\n**Not at full size: these verdicts do not count.**"
    return text


def format_notes(case: dict[str, Any]) -> str:
    if case["error"]:
        return f"**failed**: {case['error'].strip().splitlines()[-1][:120]}".replace("|", "/")
    notes = {run.get("note", "") for run in case["runs"]}
    if case["scale"] != 1:
        notes.add(f"scale {case['scale']:g}")
    return "; ".join(sorted(filter(None, notes)))


def format_scenario_table(results: Results, scenario: str) -> str:
    cases = results.scenarios[scenario]
    medians = {label: results.get_medians(scenario, label) for label in cases}
    names = list(dict.fromkeys(name for metrics in medians.values() for name in metrics))
    return format_table(
        [
            {"": label}
            | {name: format_number(metrics[name]) if name in metrics else "" for name in names}
            | {"runs": str(len(cases[label]["runs"])), "note": format_notes(cases[label])}
            for label, metrics in medians.items()
        ]
    )


def render_markdown(results: Results) -> str:
    parts = [MARKER, "## Targets", format_target_table(results), "## Measurements"]
    for name, scenario in SCENARIOS.items():
        if results.scenarios.get(name):
            parts += [f"### {scenario.title}", format_scenario_table(results, name)]
    setup = [{"": part, "Version": version} for part, version in results.setup.items()]
    return "\n\n".join([*parts, "## Hardware and versions", format_table(setup)]) + "\n"


def render_chart(results: Results) -> Figure:
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    for axes, (scenario, name) in zip(
        figure.subplots(2, 2).flat, CHARTED_METRICS.items(), strict=True
    ):
        values = {
            system.title: metrics[name]
            for system in SYSTEMS
            if (metrics := results.get_medians(scenario, system.title))
        }
        colours = [COLOURS.get(title, PEER_COLOUR) for title in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, fmt=format_number, padding=3)
        axes.set_title(f"{SCENARIOS[scenario].title} ({name})", loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def render(results: Results, output_directory: Path) -> None:
    """Write the page and the chart, laid out as in docs/. What precedes the marker is kept."""
    page, image = (
        output_directory / "performance.md",
        output_directory / "images" / "benchmarks.svg",
    )
    image.parent.mkdir(exist_ok=True)
    preamble = page.read_text().partition(MARKER)[0] if page.exists() else ""
    page.write_text(preamble + render_markdown(results))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pgtasks"}):
        render_chart(results).savefig(image, metadata={"Date": None, "Creator": None})
