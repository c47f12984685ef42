"""Objects that live in a forked process, where libraries cannot clash or share a heap."""

import multiprocessing
import signal
import time
import traceback
from contextlib import ExitStack

from tests.benchmarks.blas import FallbackError

# BLAS and OpenMP threads spin for up to 0.2 s after a call, which would slow the next contender.
QUIET_WINDOW = 0.01
QUIET_LIMIT = 1.0
EXIT_GRACE = 10.0
# A contender that takes longer to answer has hung. It may have kernels to compile first.
REPLY_LIMIT = 240.0


class MissingError(Exception):
    """A package that the process needs is not installed. The message is its name."""


class FailedError(Exception):
    """The process raised or died."""


class Forked:
    """Holds ``build(cleanup)`` in a child process, and calls its methods there."""

    def __init__(self, build):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(build, theirs))
        self._process.start()
        theirs.close()
        self._built = False

    def wait(self):
        """Returns once the object is built. Several processes can be building meanwhile."""
        if not self._built:
            self._built = True
            self._receive()

    def call(self, method, *args):
        self.wait()
        self._pipe.send((method, args))
        return self._receive()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.join(EXIT_GRACE)
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self):
        if not self._pipe.poll(REPLY_LIMIT):
            raise FailedError(f"no answer in {REPLY_LIMIT:.0f} s")
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise FailedError(f"its process ended with code {self._process.exitcode}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _serve(self, build, pipe):
        self._pipe.close()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its children itself.
        signal.signal(signal.SIGTERM, _stop)
        with ExitStack() as cleanup:
            try:
                target, reply = build(cleanup), None
                signal.signal(signal.SIGTERM, _stop)  # Importing Paddle replaces the handler.
                while True:
                    _wait_until_quiet()
                    pipe.send(reply)
                    method, args = pipe.recv()
                    reply = getattr(target, method)(*args)
            except (EOFError, SystemExit):
                pass
            except ModuleNotFoundError as error:
                pipe.send(MissingError(error.name))
            except FallbackError as error:
                pipe.send(error)
            except Exception:
                pipe.send(FailedError(traceback.format_exc().strip()))
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Let the clean-up finish.


def _stop(signum, frame):
    raise SystemExit


def _wait_until_quiet():
    give_up = time.monotonic() + QUIET_LIMIT
    while time.monotonic() < give_up:
        before = time.process_time()
        time.sleep(QUIET_WINDOW)
        if time.process_time() - before < QUIET_WINDOW / 10:
            return
