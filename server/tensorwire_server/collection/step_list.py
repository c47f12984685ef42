"""The steps of a call on a collection, as they are being listed."""

from collections.abc import Callable
from typing import Any

from tensorwire.call import ALL, Arguments, Call, Input, Output, Step, Stored
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection import commits, vectors
from tensorwire_server.collection.compactor import Compactor
from tensorwire_server.collection.ledger.ids import find_scratch
from tensorwire_server.collection.ledger.ledger import SLOT_SCRATCH
from tensorwire_server.collection.names import VECTORS
from tensorwire_server.collection.sent import COPIES
from tensorwire_server.collection.state import State, current, look_up
from tensorwire_server.collection.where import filter_scratch
from tensorwire_server.store.snapshot import Snapshot


class StepList:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.wanted: list[Output] = []

    def add(self, op: str | Callable[..., Any], *wanted: str, **arguments: Any) -> int:
        """Adds a step, of which the caller gets the ``wanted`` outputs, and gives its number."""
        number, given = len(self.steps), [pair for pair in arguments.items() if pair[1] is not None]
        self.steps.append(Step(op if isinstance(op, str) else op.__name__, Arguments(given)))
        self.wanted += [Output(number, name) for name in wanted]
        return number

    def reinterpreted(self, given: Input, dtype: str | None) -> Input | Output:
        if dtype is None:
            return given
        return Output(self.add(vectors.reinterpret, x=given, dtype=dtype), "result")


class Steps(StepList):
    """The call that is being built. The collection's state goes in as one more input."""

    def __init__(self, call: Call, name: str, snapshot: Snapshot, compactor: Compactor) -> None:
        self.name, self.snapshot, self._compactor = name, snapshot, compactor
        self._op = call.name
        self.steps, self.inputs, self.wanted = [], call.inputs.copy(), []

    def state(self) -> State:
        return look_up(self.name, self.snapshot)

    def input(self, value: Any) -> Input:
        self.inputs.append(value)
        return Input(len(self.inputs) - 1)

    def value(self, given: Input) -> Any:
        """For a stored tensor, its part."""
        value = self.inputs[given.number]
        return self.snapshot.get(value.name).part if isinstance(value, Stored) else value

    def corpus(self) -> Input:
        return self.input(Stored(self.name + VECTORS))

    def current(self) -> State:
        """For a write to plan by. It looks again once it has its turn, and so holds no version."""
        return current(self.snapshot.store, self.name)

    def write(self, scratch: int = 0, stores: int = 0, **arguments: Any) -> None:
        """The function of `writes` that has the call's name."""
        self.add(
            commits.write_rows,
            ALL,
            compactor=self.input(self._compactor),
            collection=self.name,
            write=self._op,
            scratch=_rounded_up(scratch),
            stores=_rounded_up(stores),
            **arguments,
        )

    def change(self, **arguments: Any) -> None:
        """The function of `lifecycle` that has the call's name."""
        given = {"compactor": self.input(self._compactor), "collection": self.name}
        self.add(commits.change_collection, change=self._op, **given, **arguments)

    def type_for_bits(self, state: State, given: Input) -> str | None:
        """The collection's type, if ``given`` is packed bits in the type of the other sign."""
        dtype = state.vectors.dtype
        differs = vectors.differ_in_sign_only(state.metric, self.value(given).dtype, dtype)
        return dtype.name if differs else None

    def row_scratch(self, state: State, rows: Input | None) -> int:
        """To read the rows that a call brings, and to find their ids."""
        if rows is None:
            return 0
        return _rounded_up(COPIES * int(self.value(rows).nbytes) + find_scratch(state.ledger))

    def filter_scratch(self, state: State, where: Input | None, label: str) -> int:
        """For a write to the rows that match. An empty filter is more likely a program's mistake
        than a wish to change every row."""
        if where is None:
            return 0
        if self.value(where).condition.settled():
            raise InvalidArgumentError(label)
        return filter_scratch(state.ledger.slots, True) + SLOT_SCRATCH * state.ledger.count


def _rounded_up(nbytes: int) -> int:
    """So that calls of about one size share a plan. It adds an eighth at most, and never so much
    that a full server would lack the room."""
    step = 1 << min(max(nbytes.bit_length() - 4, 12), 18)
    return -(-nbytes // step) * step
