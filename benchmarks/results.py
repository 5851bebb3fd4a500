"""The results file: scenario, then case, then its runs. A rerun replaces only the cases it runs."""

import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.harness import Metrics
from benchmarks.scenarios import SCENARIOS


class MissingMetricError(Exception):
    """A metric that was not measured, or whose case failed."""


class Results:
    def __init__(self, output_directory: Path) -> None:
        self.path = output_directory / "results.json"
        document = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.setup: dict[str, str] = document.get("setup", {})
        self.scenarios: dict[str, dict[str, dict[str, Any]]] = document.get("scenarios", {})

    def save(self) -> None:
        document = {"setup": self.setup, "scenarios": self.scenarios}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n")

    def get_medians(self, scenario: str, label: str) -> Metrics:
        case = self.scenarios.get(scenario, {}).get(label)
        if not case or case["error"] or not case["runs"]:
            return {}
        return {
            name: statistics.median(run[name] for run in case["runs"])
            for name, value in case["runs"][0].items()
            if isinstance(value, int | float)
        }

    def get_metric(self, scenario: str, label: str, name: str = "tasks/s") -> float:
        if metrics := self.get_medians(scenario, label):
            return float(metrics[name])
        was_run = label in self.scenarios.get(scenario, {})
        raise MissingMetricError(f"{scenario}: {label} {'failed' if was_run else 'was not run'}")

    def list_metric_values(self, scenario: str, name: str, excluded_label: str) -> list[float]:
        """Return the metric `name` of each case. Raise `MissingMetricError` if one lacks it."""
        cases = SCENARIOS[scenario].load_cases()
        return [
            self.get_metric(scenario, case.label, name)
            for case in cases
            if case.label != excluded_label
        ]
