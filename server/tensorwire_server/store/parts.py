"""The two places of a stored tensor's rows: the server's memory, and its file."""

from collections.abc import Iterator

from tensorwire_server.core.attachments import Attachments
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.parts import HostPart, Location, Part, RowReader
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.disk.drafts import Draft
from tensorwire_server.store.disk.files import RemoteFile, TensorFile
from tensorwire_server.store.rows import Patch


class Resident(HostPart):
    """Appends share a buffer: a version sees its own first rows, and later ones fill the rest."""

    attachments: Attachments

    def __init__(self, array: Array, buffer: Array, claim: Claim, attachments: Attachments) -> None:
        super().__init__(array, attachments=attachments)
        self.buffer = buffer
        # For the buffer. The store holds it while this is the current version, and so do readers.
        self.claim = claim

    def with_length(self, rows: int) -> "Resident":
        return Resident(self.buffer[:rows], self.buffer, self.claim, self.attachments)

    def overwrite(self, patch: Patch) -> None:
        """While nobody reads the tensor."""
        self.attachments.mark_stale(patch.rows)
        patch.apply(self.array)


class RowsInFile(Part):
    """Rows that are read from their file each time, by the server or by a worker."""

    location = Location.FILE

    def __init__(
        self,
        file: TensorFile | RemoteFile,
        spec: Spec,
        start: int = 0,
        attachments: Attachments | None = None,
    ) -> None:
        super().__init__(spec, start, attachments)
        self.file = file
        self.row_major = not file.layout.fortran_order

    def read(self, rows: slice | Array | None = None) -> Array:
        if rows is None or isinstance(rows, slice):
            return self.file.read(
                range(self.start, self.start + self.shape[0])[rows or slice(None)]
            )
        return self.file.take(rows + self.start)

    def gather(self, rows: Array, read_rows: RowReader) -> Array:
        return self.file.take(rows + self.start, read_rows)


class FilePart(RowsInFile):
    """Those of the server's own file. They outlast a put or a delete."""

    file: TensorFile

    def blocks(self, rows: Array | None = None) -> Iterator[Array]:
        is_whole = rows is None and self.shape == self.file.spec.shape
        return self.file.blocks() if is_whole else super().blocks(rows)


class Uploaded(FilePart):
    """A tensor that went from the wire straight to a finished draft, which a `put` takes over."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft.file, draft.spec)
        self.draft = draft
