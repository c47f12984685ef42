"""The ``tensorwire-store`` command. It only reads the data folder, so a server may be writing."""

import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import click

from tensorwire import __version__
from tensorwire.errors import Reason, TensorwireError
from tensorwire_server.collection.names import collections_in, tensors_of
from tensorwire_server.settings import StartupError
from tensorwire_server.store.disk.changes import Replace
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.disk.log import LOG_FILE
from tensorwire_server.store.disk.modes import Permissions
from tensorwire_server.store.disk.replica import Replica
from tensorwire_server.store.disk.system import allow_many_open_files

_DATA_DIR = click.argument(
    "data_dir", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Backs up and checks a data folder, also while a server writes to it."""
    allow_many_open_files()


@main.command()
@_DATA_DIR
def verify(data_dir: Path) -> None:
    """Checks every checksum, and that each collection is whole. Exits with 1 on any damage."""

    def check(name: str, file: TensorFile) -> None:
        if not collections_in([name]):  # Those were loaded to be checked.
            file.load()
        click.echo(f"{name}: {'ok' if file.layout.seal else 'readable, with no checksum'}")

    with _as_command_errors():
        damaged = _visit(data_dir, check)
    sys.exit(1 if damaged else 0)


@main.command()
@_DATA_DIR
@click.argument("target", type=click.Path(file_okay=False, path_type=Path))
def backup(data_dir: Path, target: Path) -> None:
    """Copies the tensors, as they all were at one moment, to a new or empty folder.

    To restore it, start a server on the copy. A damaged tensor or collection is left out, and the
    exit status is 1.
    """
    copies: list[Replace] = []
    with _as_command_errors(), ExitStack() as cleanup:
        if target.exists() and any(not p.name.startswith(".tensorwire") for p in _files(target)):
            raise click.ClickException(f"{target} is not empty")
        folder = cleanup.enter_context(closing(Folder(target)))
        if permissions := Permissions.of(data_dir):
            permissions.changed(add=stat.S_IRWXU, remove=stat.S_IRWXO).give_to(target)

        def copy(name: str, file: TensorFile) -> None:
            if file.layout.seal is None:
                file.load()  # For its version.
            draft = folder.draft(name, file.spec, file.seal.version, like=file.path)
            cleanup.enter_context(closing(draft)).fill(file.blocks())
            copies.append(Replace(name, draft))

        damaged = _visit(data_dir, copy)
        folder.commit(copies)  # So an interrupted backup has no tensors, rather than some.
        if permissions := Permissions.of(data_dir / LOG_FILE):
            permissions.give_to(target / LOG_FILE)
    nbytes = sum(each.draft.spec.nbytes for each in copies)
    click.echo(f"copied {len(copies):,} tensors, {nbytes:,} bytes")
    sys.exit(1 if damaged else 0)


def _files(folder: Path) -> Iterator[Path]:
    """A new volume has a lost+found."""
    return (path for path in folder.iterdir() if path.name != "lost+found")


def _visit(data_dir: Path, work: Callable[[str, TensorFile], None]) -> int:
    """Gives each tensor of one moment to ``work``, and a collection's two once they are checked.
    Reports the damaged ones, and counts them."""
    damaged, found = 0, Replica(data_dir).changes()
    for name in sorted(found):
        collection = next(iter(collections_in([name])), None)
        names = tensors_of(collection) if collection else (name,)
        files = {each: file for each in names if (file := found.pop(each, None)) is not None}
        try:
            whole = {each: _opened(file) for each, file in files.items()}
            if collection and whole:
                _check_collection(collection, whole)
            for each, file in whole.items():
                work(each, file)
        except TensorwireError as error:
            was_lost = any(isinstance(f, TensorFile) and f.inode.changed for f in files.values())
            if error.reason != Reason.DAMAGED_FILE or was_lost:
                raise
            click.echo(f"{collection or name}: {error}", err=True)
            damaged += 1
    return damaged


def _opened(file: TensorFile | TensorwireError) -> TensorFile:
    if isinstance(file, TensorwireError):
        raise file
    return file


def _check_collection(name: str, files: dict[str, TensorFile]) -> None:
    from tensorwire_server.collection import loading, state  # Arrow is slow to import.

    for tensor in tensors_of(name):
        if tensor not in files:
            raise state.lost_file(name, tensor)
        files[tensor].load()
    loading.check_files(name, *files.values())


@contextmanager
def _as_command_errors() -> Iterator[None]:
    try:
        yield
    except (TensorwireError, StartupError, OSError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
