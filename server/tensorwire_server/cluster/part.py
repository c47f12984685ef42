"""A sharded tensor, as the one part of a corpus whose rows the workers search."""

from tensorwire_server.cluster.dispatch import Dispatcher, Round
from tensorwire_server.cluster.worker import StartEngine, Task
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.search.corpus import Admit
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.parts import FilePart, RowsInFile


class DaskCluster:
    """The store's `Cluster`."""

    def __init__(self, address: str, start_engine: StartEngine) -> None:
        self._dispatcher = Dispatcher(address, start_engine)

    def part(self, file: TensorFile, spec: Spec) -> "ClusterPart":
        return ClusterPart(self._dispatcher, file, spec)

    def forget(self, file: TensorFile) -> None:
        self._dispatcher.forget(file.identity)

    def close(self) -> None:
        self._dispatcher.close()


class ClusterPart(FilePart):
    """The search's `RemotePart`. The store keeps its file in place while a call uses it."""

    location = Location.CLUSTER

    def __init__(self, dispatcher: Dispatcher, file: TensorFile, spec: Spec) -> None:
        super().__init__(file, spec)
        self._dispatcher = dispatcher

    def count_workers(self, ctx: Context) -> int:
        with ctx.unscheduled():
            return self._dispatcher.count_workers(ctx.check)

    def ask(self, ctx: Context, search: Search, admit: Admit | None) -> list[Found]:
        file, rows = self.file, self.shape[0]
        source = file.remote()

        def task(shards: list[range]) -> Task:
            reached = [range(s.start, min(s.stop, rows)) for s in shards if s.start < rows]
            parts = (RowsInFile(source, self.with_rows(len(each)), each.start) for each in reached)
            return Task(shards, list(map(search.of_part, parts)))

        try:
            with ctx.unscheduled():
                return self._dispatcher.run(Round(file.identity, self, task, ctx.check, admit))
        finally:
            file.check_unchanged()  # Or a worker may have read some other file.
