"""A real Dask scheduler, workers and servers, all on loopback."""

import itertools
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.cluster.loopback import HOST
from tests.support.servers import START_SECONDS, Server, clean_environment, eventually

ROOT = Path(__file__).parents[2]
LAUNCHER = "tests.cluster.loopback"
# Even without a dashboard there is an HTTP port, by default on every interface.
ON_LOOPBACK = ("--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0")


class ClusterServer(Server):
    module = LAUNCHER


class Node:
    """One ``dask`` command, with a folder of its own."""

    def __init__(self, folder, *arguments, **variables):
        self.folder = folder
        folder.mkdir()
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", LAUNCHER, "dask", *map(str, arguments), *ON_LOOPBACK],
                env=clean_environment(DASK_TEMPORARY_DIRECTORY=str(folder), **variables),
                cwd=ROOT,
                stderr=log,
            )

    def says(self, pattern):
        """Waits for ``pattern`` in its log, and gives the match."""

        def found():
            log = (self.folder / "log").read_text()
            assert self.process.poll() is None, log
            return re.search(pattern, log)

        return eventually(found, START_SECONDS)

    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def computed(self):
        """Whether a worker has done so since this was last asked."""
        try:  # In one step, or a file that appears between a look and its removal would be lost.
            (self.folder / "busy").unlink()
        except FileNotFoundError:
            return False
        return True

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster(ExitStack):
    """Ends every process that it started."""

    def __init__(self, folder):
        super().__init__()
        self.data, self.port, self.nodes = folder / "data", 0, []
        self._folders = (folder / f"node-{number}" for number in itertools.count())

    @property
    def address(self):
        return f"tcp://{HOST}:{self.port}"

    def start_scheduler(self):
        """A later one takes the port of the first."""
        scheduler = self._start(next(self._folders), "scheduler", "--port", self.port)
        self.port = int(scheduler.says(r"Scheduler at:\s+tcp://[\d.]+:(\d+)\n")[1])
        return scheduler

    def scheduler_records(self):
        """How many spans and task groups the scheduler remembers."""
        command = sys.executable, "-m", LAUNCHER, "records", self.address
        return int(subprocess.check_output(command, env=clean_environment(), cwd=ROOT))

    def start_workers(self, count, backend="numpy", memory_limit=0):
        flags = "--nthreads", 1, "--no-nanny", "--memory-limit", memory_limit
        workers = []
        for folder in itertools.islice(self._folders, count):
            variables = {"TENSORWIRE_BACKEND": backend, "WORKER_FOLDER": str(folder)}
            workers.append(self._start(folder, "worker", self.address, *flags, **variables))
        for worker in workers:
            worker.says("Registered to")
        return workers

    def start_server(self, *flags):
        """Gives a client, whose ``server`` is the process."""
        flags = "--cluster", self.address, "--data-dir", self.data, *flags
        server = self.enter_context(ClusterServer(*flags, cwd=ROOT))
        client = self.enter_context(server.client(timeout=START_SECONDS))
        client.server = server
        return client

    def _start(self, folder, *arguments, **variables):
        self.nodes.append(Node(folder, *arguments, **variables))
        self.callback(self.nodes[-1].kill)
        return self.nodes[-1]
