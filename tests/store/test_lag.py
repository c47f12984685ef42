"""A replica that falls behind, and a folder of a newer format."""

import json
import time
import zlib
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorwire
from tensorwire import UnavailableError, retries
from tensorwire.cli import app
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.disk.log import LOG_FILE, NewerFormatError
from tensorwire_server.store.disk.replica import Replica
from tensorwire_server.store.loading import Loader
from tensorwire_server.store_command import main as store_command
from tests.store.disk.harness import commit
from tests.store.harness import MIB, assert_same, names, refused
from tests.support.servers import eventually
from tests.support.service import NOT_SERVING, SERVING, Watched, refused_start

PUT = ("put", np.arange(3))
# More than these replicas' memory.
TOO_LARGE = ("put", np.zeros(9 * MIB, np.uint8))


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr(retries, "UNREACHABLE_SECONDS", 0)


def health(server):
    check = health_pb2_grpc.HealthStub(server.raw).Check
    asked = "", "tensorwire.v1.StoreService", "liveness"
    return [check(health_pb2.HealthCheckRequest(service=name)).status for name in asked]


def is_refused(read):
    try:
        read()
    except UnavailableError as error:
        return error.reason == "REPLICA_STALE"
    return False


def mark_as_format_4(folder):
    text = json.dumps({"format": 4, "log": "0" * 24, "more": "?" * 100}).encode()
    (folder / "new").write_bytes(b"%08x %s\n" % (zlib.crc32(text), text))
    (folder / "new").replace(folder / LOG_FILE)


def test_a_replica_refuses_what_is_stale_until_it_has_caught_up(tmp_path):
    flags = "--read-only", "--follow", "--memory-limit=8MiB", "--max-lag=0.5"
    with closing(Folder(tmp_path)) as folder:
        commit(folder, changed=PUT, same=PUT)
    with Watched("--data-dir", tmp_path, *flags) as server, server.client(timeout=60) as client:
        time.sleep(0.6)  # A writer that has stopped is no lag.
        eventually(lambda: server.metric("replica_lag_seconds") < 0.5)
        eventually(lambda: health(server) == [SERVING] * 3)

        with closing(Folder(tmp_path)) as folder:
            commit(folder, other=PUT)
            eventually(lambda: not is_refused(client.list_tensors) and "other" in names(client))
            commit(folder, changed=TOO_LARGE, new=PUT)
            eventually(lambda: "keeping the last state" in server.log)
            eventually(lambda: health(server) == [NOT_SERVING, NOT_SERVING, SERVING])
            for read in (
                lambda: client.get("changed"),
                lambda: client.max_abs("changed"),
                lambda: client.stat("new"),
                client.list_tensors,
                client.list_collections,
            ):
                with refused(UnavailableError, "--max-lag is 0.5", "REPLICA_STALE"):
                    read()
            eventually(lambda: not is_refused(lambda: client.get("same")))
            assert client.max_abs([-2.0]) == 2
            assert server.metric("replica_lag_seconds") > 0.5
            assert server.metric("replica_stale") == 1
            asking = ["health", "--server", server.address]
            assert app.run(asking) == 1
            assert app.run([*asking, "--liveness"]) == 0

            commit(folder, changed=("put", np.arange(5)))
            eventually(lambda: not is_refused(lambda: assert_same(client.get("changed"), range(5))))
            eventually(lambda: health(server) == [SERVING] * 3)

        mark_as_format_4(tmp_path)
        eventually(lambda: "has format 4" in server.log and health(server)[0] == NOT_SERVING)
        with refused(UnavailableError, "has format 4.*upgrade", "REPLICA_STALE"):
            client.get("same")


@pytest.mark.parametrize("max_lag", [0, 0.1])
def test_an_embedded_replica_that_cannot_look_refuses_every_name(tmp_path, monkeypatch, max_lag):
    np.save(tmp_path / "t.npy", [1])
    settings = {"data_dir": tmp_path, "read_only": True, "follow": True, "backend": "numpy"}
    with tensorwire.embedded(**settings, max_lag=max_lag) as client:
        with monkeypatch.context() as broken:
            broken.setattr(Loader, "catch_up", lambda self: 1 / 0)
            time.sleep(0.2)
            assert is_refused(lambda: client.get("t")) == bool(max_lag)
            assert client.max_abs([-2.0]) == 2
        eventually(lambda: not is_refused(lambda: client.get("t")))


def test_a_newer_format_is_refused_and_left_as_it_is(tmp_path):
    data = tmp_path / "data"
    with closing(Folder(data)) as folder:
        commit(folder, t=PUT)
    assert b'{"format":3,' in (data / LOG_FILE).read_bytes()
    following = Replica(data)
    following.changes()
    mark_as_format_4(data)
    (data / ".tensorwire.lock").unlink()
    (data / ".tensorwire-0.tmp").write_bytes(b"a draft")
    files = {path: path.read_bytes() for path in data.iterdir()}

    message = "the data folder has format 4, and this release knows formats up to 3"
    assert message in refused_start("--data-dir", data)
    with pytest.raises(UnavailableError, match=message):
        tensorwire.embedded(data_dir=data, read_only=True, backend="numpy")
    for arguments in (["verify", data], ["backup", data, tmp_path / "copy"]):
        result = CliRunner().invoke(store_command, list(map(str, arguments)))
        assert (result.exit_code, message in result.output) == (1, True)
    assert {path: path.read_bytes() for path in data.iterdir()} == files

    for _ in range(2):  # Also while there is no log.
        with pytest.raises(NewerFormatError):
            following.changes()
        (data / LOG_FILE).unlink(missing_ok=True)
