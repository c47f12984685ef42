"""The server with checksums that cost nothing, to time the real ones against."""

from tensorwire_server.main import main
from tensorwire_server.store.disk import drafts, files


def skip_checksums():
    drafts.crc32 = files.crc32 = lambda data, crc: 0


if __name__ == "__main__":
    skip_checksums()
    main()
