"""The real server on a disk that has dropped its locks: ``python -m tests.store.lockless``."""

import fcntl

from tensorwire_server.main import main

if __name__ == "__main__":
    fcntl.flock = lambda fd, operation: None
    main()
