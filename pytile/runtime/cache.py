"""Binaries and programs on disk. An entry is one file: a SHA-256 of the rest, a line of JSON, and the binary."""

import fcntl
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pytile.resources import HEADERS

FORMAT = 1
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Entry:
    binary: bytes
    compiler: str  # its name and version
    log: str


def folder() -> Path:
    user_caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PYTILE_CACHE_DIR") or Path(user_caches, "pytile")).expanduser()


def key(source: str, *settings: str) -> str:
    return hashlib.sha256(json.dumps([FORMAT, _headers_digest(), source, *settings]).encode()).hexdigest()


def files_under(root: Path, suffix: str) -> list[str]:
    """As strings, since making a Path takes longer than reading the file."""
    return sorted(f"{parent}/{name}" for parent, _, names in os.walk(root) for name in names if name.endswith(suffix))


def digest(files: Iterable[str]) -> str:
    """Of their names and contents, wherever pytile is installed."""
    found = hashlib.sha256()
    for name in files:
        with open(name, "rb", buffering=0) as file:
            found.update(b"%s\0%s\0" % (os.fsencode(os.path.basename(name)), file.read()))
    return found.hexdigest()


def fetch(key: str, compiler: str | None, build: Callable[[], Entry]) -> Entry:
    """The entry that `compiler` made, built now if need be."""
    if entry := load(key, compiler):
        return entry
    with _turn_to_build(folder() / key):
        if entry := load(key, compiler):
            return entry
        entry = build()
        store(key, entry)
        return entry


def load(key: str, compiler: str | None) -> Entry | None:
    """The entry, if it is whole and `compiler` made it. With no compiler, anyone's entry will do."""
    path = folder() / key
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, body):
        return None
    header, _, binary = body.partition(b"\n")
    entry = Entry(binary, **json.loads(header))
    return entry if compiler in (None, entry.compiler) else None


def store(key: str, entry: Entry) -> None:
    path = folder() / key
    try:
        _publish(path, entry)
    except OSError as error:
        _report_unwritable(path.parent, error.strerror)


def _checksum(path: Path, body: bytes) -> bytes:
    """It covers the key, so that an entry under another's name is no entry."""
    return hashlib.sha256(path.name.encode() + body).digest()


def _publish(path: Path, entry: Entry) -> None:
    body = json.dumps({"compiler": entry.compiler, "log": entry.log}).encode() + b"\n" + entry.binary
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(_checksum(path, body) + body)
        draft.replace(path)


@contextmanager
def _turn_to_build(path: Path) -> Iterator[None]:
    """Spares other threads and processes the same work. Nothing goes wrong without it."""
    lock = path.with_suffix(".lock")
    with ExitStack() as held:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(lock.open("w")), fcntl.LOCK_EX)
            held.callback(lock.unlink, missing_ok=True)
        yield


@cache
def _report_unwritable(folder: Path, reason: str) -> None:
    logging.getLogger("pytile").warning("pytile: cannot write to the cache in %s (%s)", folder, reason)


@cache
def _headers_digest() -> str:
    return digest(files_under(HEADERS, ".h"))
