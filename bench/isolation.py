"""Times kernels in a process of its own, so that one that hangs, or spoils its context, costs only its own row."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")
WORKERS = multiprocessing.get_context("forkserver")


class Timer:
    def __init__(self, patience: float) -> None:
        self._patience = patience  # seconds for one task, after which its kernel is taken to hang
        self._start()

    def _start(self) -> None:
        self._process = ProcessPoolExecutor(1, WORKERS)
        self._pid = self._process.submit(os.getpid).result()

    def queue(self, task: Callable[..., object], *arguments: object) -> None:
        """Work that spares a row some time. If it fails, that row does it again, and reports the fault."""
        with suppress(BrokenExecutor):
            self._process.submit(task, *arguments)

    def wait_until_idle(self) -> None:
        with suppress(BrokenExecutor):
            self._process.submit(os.getpid).result()

    def run(self, task: Callable[..., Result], *arguments: object) -> Result:
        """After a fault, the next task gets a new process."""
        try:
            return self._process.submit(task, *arguments).result(self._patience)
        except Exception:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._start()
            raise
