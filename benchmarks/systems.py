"""The systems under test, and how each is installed and started."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = PACKAGE_DIRECTORY / ".cache"
NODE_ENVIRONMENT = {"NODE_PATH": str(CACHE_DIRECTORY / "graphile" / "node_modules")}
PGTASKS_COMMAND = str(Path(sys.executable).with_name("pgtasks"))
PGTASKS_WORKER = [PGTASKS_COMMAND, "worker", "--app", "benchmarks.workload:app"]


def read_output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@dataclass(frozen=True)
class System:
    """A system that runs in the harness's own Python."""

    name: str
    title: str
    packages: tuple[str, ...]
    # Finds a task without a stored outcome. Newest first, so that it is cheap while there is one.
    unfinished_query: str
    # Slow systems drain fewer tasks, which biases the comparison in their favour, and run once.
    backlog: int = 300_000
    slow: bool = False

    @property
    def python(self) -> str:
        return sys.executable

    def install(self) -> None:
        pass

    def get_version(self) -> str:
        package = self.packages[0].partition("[")[0]
        script = (
            "import importlib.metadata as m, platform as p;"
            f"print(m.version({package!r}), 'on Python', p.python_version())"
        )
        return read_output(self.python, "-c", script)

    def build_command(self, url: str, *arguments: object) -> list[str]:
        return [
            self.python,
            "-m",
            "benchmarks.adapters.driver",
            self.name,
            url,
            *map(str, arguments),
        ]

    def build_worker_command(self, url: str) -> list[str]:
        return self.build_command(url, "work")


class Pgtasks(System):
    def build_worker_command(self, url: str) -> list[str]:
        return PGTASKS_WORKER


class PythonPeer(System):
    @property
    def python(self) -> str:
        return str(CACHE_DIRECTORY / self.name / "bin" / "python")

    def install(self) -> None:
        marker_file = CACHE_DIRECTORY / self.name / "installed"
        if not marker_file.exists():
            read_output(sys.executable, "-m", "venv", "--clear", marker_file.parent)
            read_output(self.python, "-m", "pip", "install", "-qq", "uvloop", *self.packages)
            marker_file.touch()


class NodePeer(System):
    @property
    def manifest(self) -> Path:
        return CACHE_DIRECTORY / self.name / "node_modules" / self.packages[0] / "package.json"

    def install(self) -> None:
        if not self.manifest.exists():
            read_output(
                "npm",
                "install",
                "--silent",
                "--prefix",
                CACHE_DIRECTORY / self.name,
                *self.packages,
            )

    def get_version(self) -> str:
        script = "require(process.argv[1]).version + ' on Node ' + process.versions.node"
        return read_output("node", "--print", script, self.manifest)

    def build_command(self, url: str, *arguments: object) -> list[str]:
        return [
            "node",
            str(PACKAGE_DIRECTORY / "adapters" / f"{self.name}.cjs"),
            url,
            *map(str, arguments),
        ]


def build_probe_query(table: str, condition: str = "true") -> str:
    return f"SELECT FROM {table} WHERE {condition} ORDER BY id DESC LIMIT 1"


def build_unfinished_query(first_id: int = 0) -> str:
    return build_probe_query("pgtasks.tasks", f"id >= {first_id} AND state <> 'completed'")


PSYCOPG = "psycopg[binary,pool]"
ASYNC = Pgtasks("pgtasks", "pgtasks", ("pgtasks",), build_unfinished_query())
SYNC = Pgtasks("pgtasks_sync", "pgtasks, sync handlers", ("pgtasks",), build_unfinished_query())
PYTHON_PEERS = [
    PythonPeer("pgqueuer", "PGQueuer", ("pgqueuer[asyncpg]",), build_probe_query("pgqueuer")),
    PythonPeer(
        "awa",
        "awa",
        ("awa-pg",),
        "SELECT FROM awa.jobs WHERE state <> 'completed' LIMIT 1",
        # Its view is too slow to probe, so the backlog is one that exceeds the timeout.
        slow=True,
    ),
    PythonPeer(
        "oban",
        "Oban",
        ("oban", PSYCOPG),
        build_probe_query("oban_jobs", "state <> 'completed'"),
        backlog=30_000,
        slow=True,
    ),
    PythonPeer(
        "chancy",
        "Chancy",
        ("chancy", PSYCOPG),
        build_probe_query("chancy_jobs", "state <> 'succeeded'"),
        backlog=30_000,
        slow=True,
    ),
    PythonPeer(
        "procrastinate",
        "Procrastinate",
        ("procrastinate", PSYCOPG),
        build_probe_query("procrastinate_jobs", "status <> 'succeeded'"),
        backlog=5_000,
        slow=True,
    ),
]
GRAPHILE = NodePeer(
    "graphile",
    "Graphile Worker",
    ("graphile-worker",),
    build_probe_query("graphile_worker._private_jobs"),
)
BARE = System(
    "bare", "bare psycopg loop", ("psycopg",), build_probe_query("jobs", "state <> 'completed'")
)
SYSTEMS = [ASYNC, SYNC, *PYTHON_PEERS, GRAPHILE, BARE]
