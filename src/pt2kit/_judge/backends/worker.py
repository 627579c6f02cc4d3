"""A process that hosts a back end, so that its crashes and its noise are not ours.

Requests and replies are pickles on its standard input and output. Whatever it prints goes to a
log. This module imports no torch, so a worker can start while we still import ours.
"""

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import IO, Any

from msgspec import Struct

from pt2kit._errors import Error, InputError
from pt2kit._judge.backends import failure

# Python puts the working folder first, where a user's file could shadow a package.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from pt2kit._judge.backends.worker_main import main; main()"
)
_START_SECONDS = 600.0
_LOG_BYTES = 1 << 16


class Setup(Struct, frozen=True):
    """`backend` is a built-in name or `script.py:func`. `imports` are the user's modules."""

    backend: str
    imports: tuple[str, ...] = ()


class Reply(Struct, frozen=True):
    """A value, or one of our errors, or the messages of the back end's exception."""

    value: Any = None
    error: Error | None = None
    messages: list[str] | None = None


class Worker:
    """It starts at once, and again on the first request after a crash."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.is_ready = False
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def request(
        self, stage: str, method: str, arguments: tuple[object, ...], seconds: float
    ) -> object:
        """Call a method of the worker's `Host`. Raises `Failure` if the back end fails."""
        if self._process is None:
            self._start()
        try:
            if not self.is_ready:
                self._await_ready()
            self._log_start = os.fstat(self._log.fileno()).st_size
            self._send((method, arguments))
            return self._receive(stage, seconds)
        except Error:
            raise
        except BaseException:
            self.stop()  # Its late reply would be taken for the next one.
            raise

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        """End the process, and any compiler that it has started."""
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()
        process.wait()
        assert process.stdin is not None
        with suppress(OSError):
            process.stdin.close()
        self._log.close()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (`stop` closes it)
        self._log_start = 0
        self.is_ready = False
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOT, *(os.path.abspath(entry) for entry in sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for us to handle.
        )
        arguments = (self._process.stdout, self._replies)
        threading.Thread(target=_read_replies, args=arguments, daemon=True).start()
        self._send(self.setup)

    def _await_ready(self) -> None:
        try:
            self._receive("start", _START_SECONDS)
        except Error as error:
            self.stop()
            if isinstance(error, failure.Failure):
                raise InputError(
                    f"the back end {self.setup.backend!r} can't start: {error.reason}",
                    "Check that it can be imported in this environment.",
                ) from None
            raise
        self.is_ready = True

    def _send(self, message: object) -> None:
        assert self._process is not None and self._process.stdin is not None
        with suppress(OSError):  # If it has died, the missing reply will say how.
            pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def _receive(self, stage: str, seconds: float) -> object:
        assert self._process is not None
        try:
            reply = self._replies.get(timeout=min(seconds, threading.TIMEOUT_MAX))
        except queue.Empty:
            raise self._lost(stage, f"it gave no answer in {seconds:g} s") from None
        if reply is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            raise self._lost(stage, _ending(self._process.returncode))
        if reply.error is not None:
            raise reply.error
        if reply.messages is not None:
            raise failure.refusal(stage, reply.messages, self._printed())
        return reply.value

    def _lost(self, stage: str, what_happened: str) -> failure.Failure:
        printed = self._printed()
        self.stop()
        return failure.crash(stage, what_happened, printed)

    def _printed(self) -> str:
        """The end of what it has printed during this request."""
        end = os.fstat(self._log.fileno()).st_size
        self._log.seek(max(self._log_start, end - _LOG_BYTES))
        return self._log.read().decode(errors="replace")


def _read_replies(pipe: IO[bytes], replies: "queue.SimpleQueue[Reply | None]") -> None:
    """Pass on each reply, and then None when the worker has gone."""
    try:
        with pipe, suppress(EOFError, pickle.UnpicklingError, OSError):
            while True:
                replies.put(pickle.load(pipe))
    finally:
        replies.put(None)


def _ending(status: int | None) -> str:
    if status is None:
        return "its answer couldn't be read"
    if status < 0 and -status in set(signal.Signals):
        return f"its process was killed by {signal.Signals(-status).name}"
    return f"its process exited with status {status}"


_IDLE: dict[tuple[int, Setup], Worker] = {}  # by process too, since a fork must start its own


def take_worker(setup: Setup) -> Worker:
    """A worker that is nobody else's until it is given back."""
    worker = _IDLE.pop((os.getpid(), setup), None)
    if worker is not None and not worker.is_alive:
        worker.stop()  # Its death while idle is no fault of the next program.
    return worker or Worker(setup)


def give_back(worker: Worker) -> None:
    """Keep it for the next program, which then needn't wait for the back end's imports."""
    if _IDLE.setdefault((os.getpid(), worker.setup), worker) is not worker:
        worker.stop()


@atexit.register
def stop_idle_workers() -> None:
    for key in [key for key in _IDLE if key[0] == os.getpid()]:
        _IDLE.pop(key).stop()
