"""Samples the processes and connections of every worker throughout a run."""

import threading
import time
from collections import Counter
from contextlib import suppress

import psutil

_SAMPLE_INTERVAL_SECONDS = 0.1
_SAMPLES_PER_CONNECTION_COUNT = 5


class ResourceMonitor:
    """Peaks are by the pid of the supervisor."""

    def __init__(self, machines):
        self.peak_worker_processes = Counter()
        self.peak_subprocesses = Counter()
        self.peak_connections = Counter()
        # For each pid that was seen: its supervisor's pid, and when it was last seen alive.
        self.supervisor_pids = {}
        self.last_seen_at = {}
        self._machines = machines
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _run(self):
        sample_count = 0
        while not self._stop.wait(_SAMPLE_INTERVAL_SECONDS):
            self._sample_processes()
            if (sample_count := sample_count + 1) % _SAMPLES_PER_CONNECTION_COUNT == 0:
                self._sample_connections()

    def _sample_processes(self):
        for machine in self._machines:
            worker, now = machine.worker, time.monotonic()
            with suppress(psutil.NoSuchProcess):
                processes = worker.list_descendants()
                parent_pids = {
                    p.pid: p.ppid() for p in processes if p.status() != psutil.STATUS_ZOMBIE
                }
                self.supervisor_pids |= dict.fromkeys([worker.pid, *parent_pids], worker.pid)
                self.last_seen_at |= dict.fromkeys(parent_pids, now)
                child_count = list(parent_pids.values()).count(worker.pid)
                self.peak_worker_processes |= {worker.pid: child_count}
                self.peak_subprocesses |= {worker.pid: len(parent_pids) - child_count}

    def _sample_connections(self):
        pids = (connection.pid for connection in psutil.net_connections("tcp"))
        self.peak_connections |= Counter(filter(None, map(self.supervisor_pids.get, pids)))
