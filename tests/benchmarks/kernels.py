"""The typed methods straight on a back end, with nothing of the transport or the engine."""

from tensorwire.arguments import resolve
from tensorwire.methods.sync_ops import SyncOps
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import direct, registry


class Kernels(SyncOps):
    """The ``stored`` arrays keep what ops derive from them."""

    def __init__(self, backend, stored=()):
        self.backend = backend
        self._stored = {}
        for array in stored:
            self._stored[_identity(array)] = Operand.of(array)
        self.forget()

    def forget(self):
        """Drops all that was derived. The next call makes the whole of what it needs."""
        for operand in self._stored.values():
            operand.part.attachments = _Attachments()

    def _compute(self, op, timeout, /, **fields):
        plan = registry.plan(op, direct.with_operands(self._with_stored(resolve(op, fields))))
        ctx = Context(self.backend, plan.threads_on(self.backend))
        with direct.running(ctx):
            return dict(plan.run(ctx))

    def _with_stored(self, value):
        if isinstance(value, dict):
            return {name: self._with_stored(item) for name, item in value.items()}
        if hasattr(value, "__array_interface__"):
            return self._stored.get(_identity(value), value)
        return value


def _identity(array):
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


class _Attachments:
    def __init__(self):
        self._made = {}

    def get(self, ctx, recipe, part):
        if recipe not in self._made:
            attachment = recipe.allocate(ctx, part, part.shape[0])
            attachment.fill(ctx, part, slice(0, part.shape[0]))
            self._made[recipe] = attachment
        return self._made[recipe]

    def get_some(self, ctx, recipe, part, most):
        return self.get(ctx, recipe, part), part.shape[0]
