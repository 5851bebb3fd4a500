"""The app under test, with a retention short enough that a soak also prunes."""

import os

from benchmarks.workload import app as app
from pgtasks import Retention

app.configure(retention=Retention(completed=float(os.environ["BENCHMARK_RETENTION"])))
