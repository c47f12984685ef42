"""Commits on a `Folder` with no store above it, and what the folder then holds."""

import functools
import io
from contextlib import ExitStack, closing

import numpy as np

from tensorwire_server.core.spec import Spec
from tensorwire_server.store.disk.changes import Extend, Remove, Replace
from tensorwire_server.store.disk.drafts import new_version
from tensorwire_server.store.disk.files import Role, TensorFile
from tensorwire_server.store.disk.replica import Replica


def commit(folder, **writes):
    """Each is ("put", array), ("append", array), ("link", another name) or ("delete", None)."""
    changes = []
    with ExitStack() as drafts:
        for name, (kind, values) in writes.items():
            if kind == "put":
                draft = folder.draft(name, Spec(values.shape, values.dtype))
                drafts.enter_context(closing(draft)).fill([values])
                changes.append(Replace(name, draft))
            elif kind == "append":
                file = TensorFile.open(folder.path / f"{name}.npy", Role.WRITER)
                file.load()
                changes.append(extension(name, file, len(values), [values]))
            elif kind == "link":
                file = TensorFile.open(folder.path / f"{values}.npy", Role.WRITER)
                file.load()
                link = drafts.enter_context(closing(folder.link(name, file)))
                changes.append(Replace(name, link))
            else:
                changes.append(Remove(name))
        return folder.commit(changes)


def extension(name, file, rows, blocks):
    spec = file.spec.with_rows(file.spec.shape[0] + rows)
    return Extend(name, file, spec, new_version(file.lineage), blocks)


def applied(tensors, writes):
    """What ``writes`` should make of ``tensors``."""
    before, tensors = tensors, dict(tensors)
    for name, (kind, values) in writes.items():
        old = tensors.pop(name, None)
        if kind == "link":
            tensors[name] = before[values]
        elif kind != "delete":
            tensors[name] = values if kind == "put" else np.concatenate([old, values])
    return tensors


def described(tensors):
    return {name: (a.dtype.str, a.shape, a.tobytes()) for name, a in tensors.items()}


@functools.lru_cache(64)
def _numpy_load(data):
    return np.load(io.BytesIO(data))


def numpy_sees(path):
    return described({file.stem: _numpy_load(file.read_bytes()) for file in path.glob("*.npy")})


def loaded(file):
    if isinstance(file, Exception):
        raise file
    out = np.empty(file.spec.shape, file.spec.dtype)
    file.load(out)
    return out


def replica_sees(path):
    return described({name: loaded(f) for name, f in Replica(path).changes().items() if f})
