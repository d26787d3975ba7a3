"""The room that the cache takes: which files of its folder are pytile's, and which of those go when it is full."""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pytile.errors import PytileError

ENTRY, DRAFT, LOCK = ".pytile", ".pytile-draft", ".pytile-lock"
KINDS = {"": "binaries", "programs": "programs"}  # by the subfolder that a key starts with
LIMIT_VARIABLE, MEGABYTE = "PYTILE_CACHE_LIMIT_MB", 10**6

_DEFAULT_LIMIT = 1000
_KEPT_SHARE = 0.8  # of the limit, so that many stores pass before the next scan
_ABANDONED_SECONDS, _RECOUNT_SECONDS = 3600, 24 * 3600
_TALLY = "tally.pytile"
# The folder may hold anything else, even other programs' files that are named by a hash.
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.pytile|\.pytile-lock|\.[0-9a-f]+\.pytile-draft)")


class File(NamedTuple):
    used_at: float
    size: int
    path: str
    kind: str

    @property
    def is_entry(self) -> bool:
        return self.path.endswith(ENTRY)


def limit() -> float:
    """In bytes."""
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
    with suppress(ValueError):
        if (megabytes := float(text)) >= 0:
            return megabytes * MEGABYTE
    raise PytileError(f"{LIMIT_VARIABLE} is {text!r}", f"set it to a number of megabytes, such as {_DEFAULT_LIMIT}")


def own_files(root: Path) -> Iterator[File]:
    for subfolder, kind in KINDS.items():
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(root / subfolder) as listing:
            for file in listing:
                if _OWN_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):  # another process has just taken it away
                        status = file.stat()
                        yield File(status.st_mtime, status.st_size, file.path, kind)


def account_for(root: Path, size: int) -> None:
    """Adds a new entry to a running total, so that the folder is scanned only when it is full, and once a day."""
    most, now = limit(), time.time()
    with locked(root / _TALLY) as tally:
        try:
            total, counted_at = map(int, os.read(tally, 64).split())
        except ValueError:  # new, or damaged
            total = counted_at = 0
        total += size
        if total > most or abs(now - counted_at) > _RECOUNT_SECONDS:
            total, counted_at = _trim(root, most), int(now)
        os.pwrite(tally, b"%31d %31d\n" % (total, counted_at), 0)


def clear(root: Path) -> list[File]:
    """Returns the entries that it deleted. Builds that are under way are left to finish."""
    entries = _entries_after_sweeping(root)
    for entry in entries:
        Path(entry.path).unlink(missing_ok=True)
    (root / _TALLY).unlink(missing_ok=True)
    return entries


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """The file's descriptor, while no other thread or process has it. The lock ends if its process dies."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if a child was forked meanwhile
    finally:
        os.close(descriptor)


def _trim(root: Path, most: float) -> int:
    """Returns the bytes that remain."""
    entries = _entries_after_sweeping(root)
    total = sum(entry.size for entry in entries)
    for entry in sorted(entries):
        if total <= most * _KEPT_SHARE:
            break
        Path(entry.path).unlink(missing_ok=True)
        total -= entry.size
    return total


def _entries_after_sweeping(root: Path) -> list[File]:
    """Sweeps away the drafts and locks of processes that were killed."""
    files = list(own_files(root))
    for file in files:
        if not file.is_entry and file.used_at < time.time() - _ABANDONED_SECONDS:
            Path(file.path).unlink(missing_ok=True)
    return [file for file in files if file.is_entry]
