import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytile.runtime import cache

ENTRY = cache.Entry(b"\x7fELF\n\x00binary", "nvcc 13.0", "a log\nof two lines")


class Builder:
    count = 0

    def __call__(self):
        self.count += 1
        time.sleep(0.01)
        return ENTRY


@pytest.fixture
def build():
    return Builder()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_and_is_one_private_file(build, folder):
    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(lambda _: cache.fetch("key", ENTRY.compiler, build), range(16)))
    assert (entries, build.count) == ([ENTRY] * 16, 1)
    assert [path.name for path in folder.iterdir()] == ["key"]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_another_compiler_rebuilds_and_none_reuses(build):
    for compiler, count in ((ENTRY.compiler, 1), (None, 1), ("nvcc 13.1", 2)):
        assert (cache.fetch("key", compiler, build), build.count) == (ENTRY, count)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data.replace(b"ELF", b"ELG")]
)
def test_a_damaged_entry_is_rebuilt(build, folder, damage):
    cache.fetch("key", None, build)
    (folder / "key").write_bytes(damage((folder / "key").read_bytes()))
    assert ([cache.fetch("key", None, build) for _ in range(2)], build.count) == ([ENTRY] * 2, 2)


def test_an_entry_under_another_name_is_rebuilt(build, folder):
    cache.fetch("key", None, build)
    (folder / "key").rename(folder / "other")
    assert (cache.fetch("other", None, build), build.count) == (ENTRY, 2)


def test_a_cache_that_cannot_be_written_still_gives_the_kernel(build, folder, caplog):
    folder.write_text("a file, where the folder should be")
    assert cache.fetch("key", None, build) == ENTRY
    assert "cannot write to the cache" in caplog.text


def test_the_key_covers_source_settings_headers_and_format(tmp_path, monkeypatch):
    keys = {cache.key("a", "b"), cache.key("ab"), cache.key("a", "c"), cache.key("c", "b")}
    monkeypatch.setattr(cache, "HEADERS", tmp_path)
    monkeypatch.setattr(cache, "_headers_digest", cache._headers_digest.__wrapped__)
    for text in ("old", "new"):
        (tmp_path / "tl.h").write_text(text)
        keys.add(cache.key("a", "b"))
    monkeypatch.setattr(cache, "FORMAT", cache.FORMAT + 1)
    assert len({*keys, cache.key("a", "b")}) == 7
