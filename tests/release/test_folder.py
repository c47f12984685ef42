"""A data folder that a release wrote opens whole, and goes on taking writes."""

import json
import zipfile

import numpy as np
import pytest

from tests.release import RECORDED
from tests.release.folder import TENSORS, described
from tests.support.servers import Server

HELD = json.loads((RECORDED / "data.json").read_text())


def unpacked(release, place):
    with zipfile.ZipFile(RECORDED.with_name(release) / "data.zip") as archive:
        archive.extractall(place)
    return place


@pytest.fixture(params=["0.1.0", "0.2.0"], ids=["format 1", "format 2"])
def folder(request, tmp_path):
    return unpacked(request.param, tmp_path)


def bits(array):
    return array.dtype, array.shape, array.tobytes()


def assert_holds(client, tensors):
    listed = [(each.name, each.persistent) for each in client.list_tensors()]
    assert listed == [(name, True) for name in sorted(tensors)]
    for name, expected in tensors.items():
        assert bits(client.get(name)) == bits(expected), name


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
        assert bits(np.load(folder / f"{name}.npy")) == bits(expected), name


def test_versions_and_collections_are_as_the_release_read_them_and_take_writes(tmp_path):
    flags = "--data-dir", unpacked("0.2.0", tmp_path)
    with Server(*flags, "--read-only") as server, server.client() as client:
        assert described(client) == HELD
    with Server(*flags) as server, server.client() as client:
        assert described(client) == HELD
        docs = client.collection("docs")
        assert docs.get(where={"price": np.float32(4.7)}).ids.tolist() == ["a"]
        docs.upsert(["new"], [[1, 1, 1, 1]], fields={"n": [9]})
        assert docs.delete(where={"n": 0}) == 1
    with Server(*flags) as server, server.client() as client:
        ids, _, fields = client.collection("docs").get(fields=["n"])
    assert ids.tolist() == ["", "d", "new", "not-finite", "é"]
    assert fields["n"].tolist() == [None, 7, 9, 8, 2**63 - 1]
