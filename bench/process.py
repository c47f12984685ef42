"""Objects that live in a forked process, where libraries cannot clash or share a heap."""

import multiprocessing
import signal
import time
import traceback
from contextlib import ExitStack, suppress

import psutil

from bench.blas import FallbackError

# BLAS and OpenMP threads spin for up to 0.2 s after a call, which would slow the next contender.
QUIET_WINDOW = 0.01
QUIET_LIMIT = 1.0
# Long enough for the system's clock of other processes, which ticks every 10 ms.
IDLE_WINDOW = 0.1
IDLE_LIMIT = 120.0
EXIT_GRACE = 10.0
# A contender that takes longer to answer has hung. It may have kernels to compile first.
REPLY_LIMIT = 240.0


class MissingError(Exception):
    """A package that the process needs is not installed. The message is its name."""


class FailedError(Exception):
    """The process raised or died."""


class Forked:
    """Holds ``build(cleanup)`` in a child process, and calls its methods there."""

    def __init__(self, build, limit=REPLY_LIMIT):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(build, theirs))
        self._process.start()
        theirs.close()
        self._built, self._limit = False, limit

    def wait(self):
        """Returns once the object is built. Several processes can be building meanwhile."""
        if not self._built:
            self._built = True
            self._receive()

    def call(self, method, *args):
        self.wait()
        with suppress(ConnectionError):  # The wait for a reply tells how it ended.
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
        if not self._pipe.poll(self._limit):
            raise FailedError(f"no answer in {self._limit:.0f} s")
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
                    _wait_until_still(time.process_time, QUIET_WINDOW, QUIET_LIMIT)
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


def wait_until_idle():
    """Until this process and its servers have done what they do in the background."""
    _wait_until_still(_family_cpu_seconds, IDLE_WINDOW, IDLE_LIMIT)


def _family_cpu_seconds():
    seconds = time.process_time() - time.thread_time()  # Less the work of asking.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def _wait_until_still(cpu_seconds, window, limit):
    give_up = time.monotonic() + limit
    while time.monotonic() < give_up:
        before = cpu_seconds()
        time.sleep(window)
        if cpu_seconds() - before < window / 8:
            return
