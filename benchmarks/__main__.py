"""Benchmark pgtasks and its peers on an embedded PostgreSQL 18, and compare with the targets."""

import argparse
import platform
import re
import sys
import traceback
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from benchmarks import report
from benchmarks.database import SETTINGS, Database
from benchmarks.harness import BenchmarkContext, Case
from benchmarks.results import Results
from benchmarks.scenarios import SCENARIOS
from benchmarks.systems import CACHE_DIRECTORY, PACKAGE_DIRECTORY, SYSTEMS
from pgtasks.embedded import EmbeddedPostgres

RESULTS_DIRECTORY = PACKAGE_DIRECTORY / "results"
STARTED_AT = f"{datetime.now(UTC):%Y-%m-%d %H:%M}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_argument, systems = parser.add_argument, [system.name for system in SYSTEMS]
    scenarios = list(SCENARIOS)
    add_argument(
        "--scenarios",
        nargs="+",
        choices=scenarios,
        default=scenarios,
        metavar="NAME",
        help="of %(choices)s",
    )
    add_argument(
        "--skip", nargs="+", choices=scenarios, default=[], metavar="NAME", help="scenarios to skip"
    )
    add_argument(
        "--systems",
        nargs="+",
        choices=systems,
        default=systems,
        metavar="NAME",
        help="of %(choices)s",
    )
    add_argument("--cases", default="", metavar="TEXT", help="only cases whose label contains this")
    add_argument(
        "--repeat", type=int, default=3, help="runs of each case but the slowest (%(default)s)"
    )
    add_argument("--repeat-all", action="store_true", help="also repeat the cases that run once")
    add_argument(
        "--scale", type=float, default=1, help="multiplies sizes, such as 0.01 for a smoke run"
    )
    add_argument(
        "--cap", type=float, default=20, help="seconds before a peer is stopped (%(default)s)"
    )
    add_argument("--soak", type=float, help="seconds of the soak (600 times the scale)")
    add_argument(
        "--output",
        type=Path,
        help="directory (benchmarks/results; in the cache if --scale is not 1)",
    )
    add_argument("--render", action="store_true", help="only render the stored results")
    options = parser.parse_args()
    if min(options.repeat, options.scale, options.cap) <= 0:
        parser.error("--repeat, --scale and --cap must be above zero")
    options.soak = options.soak or 600 * options.scale
    options.output = options.output or (
        RESULTS_DIRECTORY if options.scale == 1 else CACHE_DIRECTORY / "smoke"
    )
    return options


class ScenarioRunner:
    def __init__(
        self, options: argparse.Namespace, bench: BenchmarkContext, results: Results
    ) -> None:
        self.options, self.bench, self.results = options, bench, results
        self.installed_systems: set[str] = set()
        self.failure_count = 0

    def run_scenario(self, name: str) -> None:
        """Interleave the cases, so that drift in the machine's speed affects them equally."""
        options, records = self.options, self.results.scenarios.setdefault(name, {})
        all_cases = SCENARIOS[name].load_cases()
        for obsolete in records.keys() - {case.label for case in all_cases}:
            del records[obsolete]
        cases = [
            case
            for case in all_cases
            if case.system.name in options.systems and options.cases in case.label
        ]
        for repetition in range(options.repeat):
            for case in cases:
                if repetition == 0:
                    records[case.label] = {
                        "measured": STARTED_AT, "scale": options.scale, "error": None, "runs": []
                    }  # fmt: skip
                elif records[case.label]["error"] or (case.once and not options.repeat_all):
                    continue
                self.run_case(name, case, records[case.label])
                self.results.save()

    def run_case(self, scenario: str, case: Case, record: dict[str, Any]) -> None:
        print(f"{scenario}: {case.label}: ", end="", flush=True)
        self.bench.log = (
            CACHE_DIRECTORY / "logs" / (re.sub(r"\W+", "-", f"{scenario} {case.label}") + ".log")
        )
        self.bench.log.write_text("")
        start = monotonic()
        try:
            if case.system.name not in self.installed_systems:
                case.system.install()
                self.results.setup[case.system.title] = case.system.get_version()
                self.installed_systems.add(case.system.name)
            metrics = case.run(self.bench)
        except Exception as error:
            self.failure_count += 1
            record["error"] = f"{type(error).__name__}: {error}".replace(
                str(PACKAGE_DIRECTORY.parent), "."
            )
            with self.bench.log.open("a") as log:
                traceback.print_exc(file=log)
            print(f"FAILED: {record['error']}")
        else:
            record["runs"].append(metrics)
            formatted_metrics = [
                f"{report.format_number(value)} {name}"
                for name, value in metrics.items()
                if isinstance(value, int | float)
            ]
            print(f"{', '.join(formatted_metrics)} [{monotonic() - start:.0f} s]")


def run_scenarios(options: argparse.Namespace, results: Results) -> int:
    (CACHE_DIRECTORY / "logs").mkdir(parents=True, exist_ok=True)
    with EmbeddedPostgres(version=18, settings=SETTINGS) as postgres:
        server = Database(postgres.url)
        bench = BenchmarkContext(server, options.scale, options.cap, options.soak)
        settings = ", ".join(f"{name}={value}" for name, value in SETTINGS.items())
        results.setup["PostgreSQL"] = f"{server.fetch_value('SHOW server_version')}: {settings}"
        results.setup["Machine"] = (
            f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} cores and"
            f" {psutil.virtual_memory().total / 2**30:.0f} GiB, shared by all processes"
        )
        runner = ScenarioRunner(options, bench, results)
        with closing(server.connection), bench.cleanup:
            for name in SCENARIOS:
                if name in options.scenarios and name not in options.skip:
                    runner.run_scenario(name)
    return runner.failure_count


def main() -> int:
    options = parse_arguments()
    results = Results(options.output)
    failure_count = 0 if options.render else run_scenarios(options, results)
    results.save()
    report.render(
        results,
        PACKAGE_DIRECTORY.parent / "docs"
        if options.output == RESULTS_DIRECTORY
        else options.output,
    )
    print(f"\n{report.format_target_table(results)}\n\nResults: {options.output}")
    print(f"Each case's log and slowest statements: {CACHE_DIRECTORY / 'logs'}")
    if failure_count:
        print(f"Cases that failed: {failure_count}")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
