"""A client that makes each call both embedded and on a server, and holds them to one answer."""

import dataclasses

import numpy as np

from tensorwire import Client, CollectionInfo, StoredTensor, TensorwireError


class BothWays(Client):
    """Not for calls that depend on a version, or on the order of threads."""

    def __init__(self, embedded, served):
        self._transport = _Comparing(embedded._transport, served._transport)


class _Comparing:
    def __init__(self, *transports):
        self._transports = transports

    def run(self, call, timeout, progress=None):
        embedded, served = (_outcome(each, call, timeout) for each in self._transports)
        if isinstance(embedded, TensorwireError):
            assert (repr(embedded), embedded.reason) == (repr(served), served.reason)
            raise embedded
        assert not isinstance(served, TensorwireError), served
        assert len(embedded) == len(served)
        for ours, theirs in zip(embedded, served, strict=True):
            assert_same_answer(_with_rows_read(ours), theirs)
        return embedded


def _outcome(transport, call, timeout):
    try:
        return transport.run(dataclasses.replace(call, inputs=call.inputs.copy()), timeout)
    except TensorwireError as error:
        return error


def _with_rows_read(outputs):
    from tensorwire.collection.plain import as_numpy

    return {n: as_numpy(v, (-1,)) if isinstance(v, dict) else v for n, v in outputs.items()}


def assert_same_answer(one, other):
    assert type(one) is type(other)
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for name in one:
            assert_same_answer(one[name], other[name])
    elif isinstance(one, StoredTensor):
        assert dataclasses.replace(one, version=other.version) == other
    elif isinstance(one, CollectionInfo):  # Commits are counted from the time of creation.
        assert dataclasses.replace(one, commit=other.commit) == other
    elif not isinstance(one, np.ndarray):
        assert one == other
    else:
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        assert all(each.flags.writeable and each.flags.c_contiguous for each in (one, other))
        if one.dtype == object:
            assert one.tolist() == other.tolist()
        else:
            assert np.asarray(one).tobytes() == np.asarray(other).tobytes()
            assert np.array_equal(np.ma.getmask(one), np.ma.getmask(other))
