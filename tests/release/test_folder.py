"""A data folder that the release wrote opens whole, and goes on taking writes."""

import zipfile

import numpy as np
import pytest

from tests.release import RECORDED
from tests.release.folder import TENSORS
from tests.support.servers import Server


@pytest.fixture
def folder(tmp_path):
    with zipfile.ZipFile(RECORDED / "data.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def described(array):
    return array.dtype, array.shape, array.tobytes()


def assert_holds(client, tensors):
    listed = [(each.name, each.persistent) for each in client.list_tensors()]
    assert listed == [(name, True) for name in sorted(tensors)]
    for name, expected in tensors.items():
        assert described(client.get(name)) == described(expected), name


def test_a_replica_reads_it_and_changes_nothing(folder):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with Server("--data-dir", folder, "--read-only") as server, server.client() as client:
        assert_holds(client, TENSORS)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_appends_to_it_survive_a_restart_and_numpy_reads_them(folder):
    grown = dict(TENSORS)
    with Server("--data-dir", folder) as server, server.client() as client:
        assert_holds(client, TENSORS)
        for name in TENSORS.keys() - {"scalar"}:
            client.append(name, TENSORS[name])
            grown[name] = np.concatenate([TENSORS[name]] * 2)
    with Server("--data-dir", folder) as server, server.client() as client:
        assert_holds(client, grown)
    for name, expected in grown.items():
        assert described(np.load(folder / f"{name}.npy")) == described(expected), name
