"""Calls functions in other processes: passes, which threads would not run in parallel, and kernels that may crash.

A worker is a new interpreter that never imports `__main__`. So, unlike `multiprocessing`, it is safe in a script with
no guard, in a notebook, and after CUDA has started.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import Any, TypeVar

from pytile.errors import PytileError

Result = TypeVar("Result")

_COMMAND = sys.executable, "-P", "-W", "ignore", "-c", f"from {__name__} import serve; serve()"


class WorkerError(PytileError):
    """A call raised in a worker, or the worker died or was stopped."""


class Worker:
    """Its process starts at the first call, and again after `stop`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def call(self, function: Callable[..., Result], *arguments: object, timeout: float | None = None) -> Result:
        connection = self._connection if self._process else self._start()
        try:
            if self._is_closed:
                raise EOFError
            # `send` would share tensors' memory, which a faulty kernel could then spoil.
            connection.send_bytes(pickle.dumps((function, arguments, timeout)))
            if not connection.poll(timeout):
                self.stop()
                raise WorkerError(f"it was stopped after {timeout:.3g} s")
            result: Result
            result, failure = connection.recv()
        except (EOFError, OSError):
            self.stop()
            raise WorkerError("its process ended") from None
        if failure:
            raise WorkerError(failure)
        return result

    def stop(self) -> None:
        self._kill()
        if process := self._process:
            self._process = None
            process.wait()
            self._connection.close()
            self._scratch.cleanup()

    def interrupt(self) -> None:
        """From any thread. The call in progress fails, and so do all later ones."""
        self._is_closed = True
        self._kill()

    def _kill(self) -> None:
        if process := self._process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the device compiler that it may be running

    def _start(self) -> Connection:
        self._scratch = tempfile.TemporaryDirectory(prefix="pytile-", ignore_cleanup_errors=True)
        environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "TMPDIR": self._scratch.name}
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                _COMMAND,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | environment,
                process_group=0,
            )
        return self._connection


class Pool:
    def __init__(self, size: int) -> None:
        self.size, self._workers = size, [Worker() for _ in range(size)]
        self._threads, self._idle = ThreadPoolExecutor(size), LifoQueue[Worker]()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, function: Callable[..., Result], *arguments: object, timeout: float) -> Future[Result]:
        def call() -> Result:
            worker = self._idle.get()
            try:
                return worker.call(function, *arguments, timeout=timeout)
            finally:
                self._idle.put(worker)

        return self._threads.submit(call)

    def close(self) -> None:
        """Abandons the calls that are not done."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.interrupt()
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()


def serve() -> None:
    os.nice(5)  # the parent may be timing kernels
    connection = Connection(sys.stdin.fileno())
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(_outcome(*connection.recv()))


def _outcome(
    function: Callable[..., object], arguments: tuple[Any, ...], timeout: float | None
) -> tuple[object, str | None]:
    signal.alarm(0 if timeout is None else int(timeout) + 5)  # in case the parent is killed during a hang
    try:
        return function(*arguments), None
    except Exception as error:
        return None, reason_of(error)
    finally:
        signal.alarm(0)


def reason_of(error: Exception) -> str:
    if isinstance(error, PytileError):
        return f"{error.location}: {error.cause}" if error.location else error.cause
    return f"{type(error).__name__}: {error}"
