"""Drafts of unknown length, and renames that copy nothing."""

import errno
import os
from contextlib import closing

import numpy as np
import pytest

from tensorwire_server.core.spec import Spec
from tensorwire_server.store.disk import npy
from tensorwire_server.store.disk.changes import Remove, Replace
from tensorwire_server.store.disk.drafts import can_grow
from tensorwire_server.store.disk.files import Role, TensorFile
from tensorwire_server.store.disk.folder import Folder
from tests.store.disk.harness import commit, described, extension, numpy_sees, replica_sees

ROWS = np.arange(12.0).reshape(4, 3)


def test_a_draft_learns_its_number_of_rows_at_the_end(tmp_path):
    with closing(Folder(tmp_path)) as folder:
        with closing(folder.draft("t", Spec((0, 3), ROWS.dtype))) as draft:
            for _ in range(30):
                draft.write(npy.elements(ROWS))
            draft.sync()
            draft.finish(Spec((120, 3), ROWS.dtype))
            folder.commit([Replace("t", draft)])
        assert replica_sees(tmp_path) == described({"t": np.tile(ROWS, (30, 1))})


@pytest.mark.parametrize("kind", ["hard link", "no links", "symlink", "no seal"])
def test_a_renamed_file_keeps_its_version_and_its_readers_and_grows(tmp_path, monkeypatch, kind):
    def no_links(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    path = tmp_path / "old.npy"
    with closing(Folder(tmp_path)) as folder:
        old = commit(folder, old=("put", ROWS), new=("put", -ROWS))["old"]
        if kind == "no links":
            monkeypatch.setattr(os, "link", no_links)
        elif kind != "hard link":
            if kind == "symlink":
                path.symlink_to(path.rename(tmp_path / "elsewhere"))
            else:
                np.save(path, ROWS)
            (old := TensorFile.open(path, Role.WRITER)).load()
        inode = path.stat().st_ino
        with closing(folder.link("new", old)) as link:
            new = folder.commit([Replace("new", link), Remove("old")])["new"]
        assert new.seal == old.seal
        assert (new.path.stat().st_ino == inode) == (kind == "hard link")
        assert can_grow(new, new.spec.with_rows(8))
        commit(folder, old=("put", -ROWS))
        folder.commit([extension("new", new, 4, [ROWS])])
        np.testing.assert_array_equal(old.read(), ROWS)
    expected = described({"new": np.vstack([ROWS, ROWS]), "old": -ROWS})
    assert numpy_sees(tmp_path) == replica_sees(tmp_path) == expected
    assert not list(tmp_path.glob("*.tmp"))


def test_a_link_that_is_not_committed_leaves_the_file_able_to_grow(tmp_path):
    with closing(Folder(tmp_path)) as folder:
        file = commit(folder, old=("put", ROWS))["old"]
        folder.link("new", file).close()
        assert can_grow(file, file.spec.with_rows(8))
