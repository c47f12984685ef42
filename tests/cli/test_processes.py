"""The command as a process: on a terminal, interrupted, and against secured servers."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import sys
import tempfile
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import trustme
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tensorwire.cli import progress

COMMAND = [sys.executable, "-m", "tensorwire.cli"]
PATIENCE = 60


@contextlib.contextmanager
def running(*arguments, **options):
    with subprocess.Popen(*arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(terminal, pattern):
    seen, deadline = "", time.monotonic() + PATIENCE
    while not re.search(pattern, seen):
        assert select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0], seen
        seen += os.read(terminal, 4096).decode(errors="replace")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_long_job_shows_a_bar_and_stops_without_a_trace(files, stop, rng):
    np.save("x.npy", rng.standard_normal((20_000, 1), np.float32))
    Path("d.csv").write_text("the old result")
    # Small blocks, so that there is progress to show at once, however slow the machine.
    small_blocks = (
        "import sys; from tensorwire.cli import distances, main;"
        "distances.BLOCK_DISTANCES = 20_000; sys.exit(main())"
    )
    terminal, far_end = pty.openpty()
    termios.tcsetwinsize(far_end, (24, 100))
    arguments = [sys.executable, "-c", small_blocks, "cdist", "x.npy", "-o", "d.csv"]
    with os.fdopen(terminal), running(arguments, stdout=far_end, stderr=far_end) as process:
        os.close(far_end)
        read_until(terminal, r"cdist: +\d+%.*/400M")
        assert not psutil.Process(process.pid).children()
        process.send_signal(stop)
        assert process.wait(PATIENCE) == 128 + stop
    assert files() == ["d.csv", "x.npy"]
    assert Path("d.csv").read_text() == "the old result"


@pytest.mark.parametrize("stuck", [False, True])
def test_ctrl_c_ends_dedup_without_a_trace_even_if_a_kernel_cannot_stop(files, rng, stuck):
    np.save("x.npy", rng.standard_normal((200_000, 24), np.float32))
    # A compilation is as deaf to Ctrl-C as this sleep, which would outlast the test's patience.
    program = (
        "import sys, time; from tensorwire.cli import main;"
        "from tensorwire_server.embedding import Embedded;"
        + "Embedded._run = lambda *_: time.sleep(600);" * stuck
        + "sys.exit(main())"
    )
    terminal, far_end = pty.openpty()
    termios.tcsetwinsize(far_end, (24, 100))
    line = "dedup x.npy -r 1 -p 1 -o clean.npy --report removed.csv"
    arguments = [sys.executable, "-c", program, *line.split()]
    with os.fdopen(terminal), running(arguments, stdout=far_end, stderr=far_end) as process:
        os.close(far_end)
        read_until(terminal, r"find_duplicates: +\d+%")
        process.send_signal(signal.SIGINT)
        read_until(terminal, "tensorwire: interrupted")
        assert process.wait(PATIENCE) == 130
    assert files() == ["x.npy"]


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_a_bar(cli, served, monkeypatch, terminal):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    np.save("x.npy", np.ones(3))
    status, _, err = cli.call("put x x.npy")
    assert (status, "put: " in err, bool(err)) == (0, terminal, terminal)


def test_a_pipe_may_close_early_without_a_message(served, rng):
    np.save("x.npy", rng.standard_normal((500, 1), np.float32))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running([*COMMAND, "cdist", "x.npy"], **pipes) as process:
        assert process.stdout.readline().startswith(b"0.0,")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_token_and_client_certificates(cli, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    for name in ("localhost", "client"):
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(f"{name}.pem")
    Path("token").write_text("open-sesame\r\n")
    flags = "--listen 127.0.0.1:0 --token-file token --tls-client-ca ca.pem"
    flags += " --tls-cert localhost.pem --tls-key localhost.pem"
    server = [sys.executable, "-m", "tensorwire_server", *flags.split()]
    with running(server, stderr=subprocess.PIPE, text=True) as process:
        lines = (re.search(r"127\.0\.0\.1:([1-9]\d*)", line) for line in process.stderr)
        monkeypatch.setenv("TENSORWIRE_SERVER", f"localhost:{next(filter(None, lines))[1]}")
        tls = "--tls-ca ca.pem --tls-client-cert client.pem --tls-client-key client.pem"
        assert "backend: numpy" in cli.ok(f"info {tls} --token-file token")
        assert cli.ok(f"health {tls}") == "SERVING\n"
        assert "token" in cli.error(f"info {tls}")
        assert "no answer from the server at localhost" in cli.error("health --tls-ca ca.pem")
        monkeypatch.setenv("TENSORWIRE_TOKEN", "open-sesame")
        assert "backend: numpy" in cli.ok(f"info {tls}")
        assert cli.error("info --tls-ca gone.pem") == "gone.pem: No such file or directory"


def test_health_follows_the_servers_variables_and_passes_only_when_serving(cli, monkeypatch):
    service, server = health.HealthServicer(), grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with tempfile.TemporaryDirectory() as folder:
        try:
            monkeypatch.setenv("TENSORWIRE_LISTEN", f"0.0.0.0:{port}")
            assert cli.ok("health") == "SERVING\n"
            monkeypatch.setenv("TENSORWIRE_LISTEN", f"unix:{folder}/nobody")
            assert cli.error("health").startswith(f"no answer from the server at unix:{folder}")
            monkeypatch.setenv("TENSORWIRE_HEALTH_LISTEN", f"127.0.0.1:{port}")
            service.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
            assert cli.error("health --tls") == f"the server at 127.0.0.1:{port} is NOT_SERVING"
        finally:
            server.stop(None).wait()
