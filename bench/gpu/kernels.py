"""The typed methods on an engine in this process, with no transport."""

from types import SimpleNamespace

from tensorwire.call import Call, Stored
from tensorwire.embedded_client import EmbeddedClient
from tensorwire.methods.ops import Ops
from tensorwire.signatures import call_of
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.engine import device_calls
from tensorwire_server.engine.engine import Engine


class Kernels(Ops):
    """Where one of the ``stored`` arrays is an argument, the engine takes it from its store."""

    def __init__(self, backend, stored=()):
        self.engine = Engine(backend)
        self._arrays = list(stored)
        self._names = {_identity(array): f"t{i}" for i, array in enumerate(self._arrays)}
        self.forget()

    def forget(self):
        """Stores the arrays anew, which drops all that was derived from them."""
        for array in self._arrays:
            call = Call.of("put", {"name": self._names[_identity(array)], "tensor": array})
            call.owns_arrays = True  # Nothing writes to them, so the store needs no copy.
            self.engine.run(call)

    def embedded(self):
        """A client for arrays on the engine's GPU. Unlike `embedded`, it needs no other package."""
        engine = self.engine

        def run(call, timeout, progress=None):
            return device_calls.adopted(call, engine.backend).run(engine, Cancellation())

        return EmbeddedClient(SimpleNamespace(run=run), engine.backend.dlpack_device)

    def close(self):
        self.engine.close()
        self.engine.store.close()

    def _perform(self, op, fields, answer, timeout, progress=None):
        call = call_of(op, fields)
        call.inputs[:] = map(self._with_stored, call.inputs)
        return answer(**self._run(call)[0])

    def _run(self, call):
        return self.engine.run(call)

    def _with_stored(self, value):
        if isinstance(value, dict):
            return {name: self._with_stored(item) for name, item in value.items()}
        if hasattr(value, "__array_interface__") and _identity(value) in self._names:
            return Stored(self._names[_identity(value)])
        return value


def _identity(array):
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
