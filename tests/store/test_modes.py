"""Who may read the data folder, and that a rewrite or a backup never changes it."""

import errno
import os
import stat
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner

from tensorwire_server.core.spec import Spec
from tensorwire_server.store.disk.changes import Replace
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store_command import main as store_command
from tests.store.disk.harness import commit
from tests.store.harness import serving
from tests.support.servers import eventually

TABLE = np.ones((4, 3), np.float32)
LOG, LOCK = ".tensorwire.log", ".tensorwire.lock"
# Root may give a file any group, and another user only one of its own.
OTHER_GROUP = 4711 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(folder):
    return {".": mode(folder)} | {path.name: mode(path) for path in folder.iterdir()}


@pytest.mark.parametrize(("umask", "file", "folder"), [(0, 0o660, 0o770), (0o022, 0o640, 0o750)])
def test_others_get_no_access_to_what_is_new(tmp_path, umask, file, folder):
    with serving("--data-dir", tmp_path / "data", umask=umask) as client:
        client.put("t", TABLE)
        client.create_collection("c", 3).upsert(range(4), TABLE)
    names = LOG, LOCK, ".tensorwire.reserve", "t.npy", "c@log.npy", "c@vectors.npy"
    assert modes(tmp_path / "data") == {".": folder} | dict.fromkeys(names, file)


def test_a_put_a_compaction_and_a_restart_keep_the_mode_and_the_group(tmp_path):
    chosen = {"t.npy": 0o600, "mine.npy": 0o664, "c@log.npy": 0o660, "c@vectors.npy": 0o604}
    chosen[LOG] = 0o600
    np.save(tmp_path / "mine.npy", np.asfortranarray(TABLE))  # Its first append rewrites it.
    with serving("--data-dir", tmp_path) as client:
        client.put("t", TABLE)
        client.create_collection("c", 256).upsert(range(4000), np.ones((4000, 256)))
    inodes = {}
    for name, bits in chosen.items():
        os.chown(tmp_path / name, -1, OTHER_GROUP)
        (tmp_path / name).chmod(bits)
        inodes[name] = (tmp_path / name).open("rb")  # So that its number is not used again.

    with serving("--data-dir", tmp_path) as client:
        client.put("t", -TABLE)
        client.append("mine", TABLE)
        client.collection("c").delete(range(1, 4000))
        eventually(lambda: not any(os.fstat(old.fileno()).st_nlink for old in inodes.values()))
    for name, old in inodes.items():
        old.close()
        path = tmp_path / name
        assert (mode(path), path.stat().st_gid) == (chosen[name], OTHER_GROUP), name


def test_a_draft_is_as_private_as_its_file_and_a_chmod_during_an_upload_lasts(tmp_path):
    with closing(Folder(tmp_path)) as folder:
        commit(folder, t=("put", TABLE))
        (tmp_path / "t.npy").chmod(0o600)
        with closing(folder.draft("t", Spec(TABLE.shape, TABLE.dtype))) as draft:
            assert mode(draft.path) == 0o600
            (tmp_path / "t.npy").chmod(0o400)
            draft.fill([TABLE])
            folder.commit([Replace("t", draft)])
    assert mode(tmp_path / "t.npy") == 0o400


def test_the_rights_of_a_group_do_not_pass_to_another(tmp_path, monkeypatch):
    def not_a_member(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    with closing(Folder(tmp_path)) as folder:
        commit(folder, t=("put", TABLE))
        os.chown(tmp_path / "t.npy", -1, OTHER_GROUP)
        monkeypatch.setattr(os, "chown", not_a_member)
        commit(folder, t=("put", -TABLE))
    assert mode(tmp_path / "t.npy") == (0o640 if os.getegid() == OTHER_GROUP else 0o600)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("source", "copied"), [(0o700, 0o700), (0o2750, 0o2750), (0o755, 0o750)])
def test_a_backup_keeps_the_modes(tmp_path, source, copied, exists):
    data, copy = tmp_path / "data", tmp_path / "copy"
    with closing(Folder(data)) as folder:
        commit(folder, plain=("put", TABLE), private=("put", TABLE))
    for name, bits in {".": source, "private.npy": 0o400, LOG: 0o600}.items():
        (data / name).chmod(bits)
    os.chown(data / "plain.npy", -1, OTHER_GROUP)
    if exists:
        copy.mkdir()
    assert CliRunner().invoke(store_command, ["backup", str(data), str(copy)]).exit_code == 0
    assert modes(copy) == modes(data) | {".": copied}
    assert (copy / "plain.npy").stat().st_gid == OTHER_GROUP
