"""`tensorwire.local`: a server for this user alone, that leaves nothing behind."""

import gc
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import tensorwire
from tests.support.servers import eventually


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_is_private_takes_settings_and_ends_with_its_client(monkeypatch):
    monkeypatch.setenv("TENSORWIRE_TOKEN", "for another server")
    monkeypatch.setenv("TENSORWIRE_METRICS_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("TENSORWIRE_BACKEND", "numpy")
    with tensorwire.local(memory_limit="64MiB", read_only=False, threads=1) as client:
        info = client.info()
        assert (info.backend, info.device, info.memory_limit) == ("numpy", "CPU, 1 thread", 2**26)
        folder = Path(client.address.removeprefix("unix:")).parent
        assert folder.stat().st_mode & 0o077 == 0
        assert psutil.Process(client.pid).net_connections("inet") == []
    assert is_gone(client.pid)
    assert not folder.exists()


def test_it_lasts_as_long_as_a_pipeline_of_its_client():
    client = tensorwire.local(backend="numpy")
    pid, pipeline = client.pid, client.pipeline()
    del client
    gc.collect()
    assert not is_gone(pid)
    assert pipeline.run(pipeline.max_abs([-2.0])) == 2
    del pipeline
    gc.collect()
    assert is_gone(pid)


def test_it_ends_when_its_parent_is_killed():
    program = (
        "import tensorwire; c = tensorwire.local(backend='numpy');"
        "print(c.pid, c.address, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        pid, address = parent.stdout.readline().split()
        assert not is_gone(int(pid))
        parent.kill()
    eventually(lambda: is_gone(int(pid)))
    assert not Path(address.removeprefix("unix:")).parent.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory_limit": "plenty"}, "--memory-limit.*plenty"),
        ({"colour": "red"}, "--colour"),
        ({"listen": "127.0.0.1:0"}, "listen is no setting of a private server"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(tensorwire.InvalidArgumentError, match=message):
        tensorwire.local(**settings)
