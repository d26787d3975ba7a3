import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytile.errors import PytileError
from pytile.runtime import cache, cache_space

ENTRY = cache.Entry(b"\x7fELF\n\x00binary", "nvcc 13.0", "a log\nof two lines")
KEY, *OTHERS = (cache.key(str(number)) for number in range(101))
HOUR, NOBODY = 3600, 65534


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


def file_of(key):
    return cache.folder() / f"{key}.pytile"


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def store_sized(key, size=10_000):
    cache.store(key, cache.Entry(bytes(size - 100), "", ""))


def test_an_entry_is_built_once_and_is_one_private_file(build, folder):
    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(lambda _: cache.fetch(KEY, ENTRY.compiler, build), range(16)))
    assert (entries, build.count) == ([ENTRY] * 16, 1)
    assert set(folder.iterdir()) == {file_of(KEY), folder / "tally.pytile"}
    assert folder.stat().st_mode & 0o777 == 0o700


def test_another_compiler_rebuilds_and_none_reuses(build):
    for compiler, count in ((ENTRY.compiler, 1), (None, 1), ("nvcc 13.1", 2)):
        assert (cache.fetch(KEY, compiler, build), build.count) == (ENTRY, count)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data.replace(b"ELF", b"ELG")]
)
def test_a_damaged_entry_is_rebuilt(build, damage):
    cache.fetch(KEY, None, build)
    file_of(KEY).write_bytes(damage(file_of(KEY).read_bytes()))
    assert ([cache.fetch(KEY, None, build) for _ in range(2)], build.count) == ([ENTRY] * 2, 2)


def test_an_entry_under_another_name_is_rebuilt(build):
    cache.fetch(KEY, None, build)
    file_of(KEY).rename(file_of(OTHERS[0]))
    assert (cache.fetch(OTHERS[0], None, build), build.count) == (ENTRY, 2)


def test_a_cache_that_cannot_be_written_still_gives_the_kernel(build, folder, caplog):
    folder.write_text("a file, where the folder should be")
    assert cache.fetch(KEY, None, build) == ENTRY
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


def test_no_umask_opens_the_cache_to_others(folder):
    before = os.umask(0)
    try:
        cache.store(f"programs/{KEY}", ENTRY)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "programs")] == [0o700] * 2
    assert cache.load(f"programs/{KEY}", None) == ENTRY


@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_an_entry_that_others_may_write_is_replaced(build, caplog, mode):
    cache.store(KEY, cache.Entry(b"not what was built", ENTRY.compiler, ""))
    file_of(KEY).chmod(mode)
    assert ([cache.fetch(KEY, None, build) for _ in range(2)], build.count) == ([ENTRY] * 2, 1)
    assert caplog.text.count("that other users may write to") == 1


def test_another_users_entry_is_ignored(monkeypatch, caplog):
    cache.store(KEY, ENTRY)
    if os.geteuid() == 0:
        os.chown(file_of(KEY), NOBODY, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert cache.load(KEY, None) is None
    assert f"belong to another user (uid {file_of(KEY).stat().st_uid})" in caplog.text


def test_links_are_neither_read_nor_written_through(build, folder, tmp_path, caplog):
    cache.store(KEY, ENTRY)
    outside = file_of(KEY).rename(tmp_path / "outside")
    content = outside.read_bytes()
    for link in (file_of(KEY), folder / f"{KEY}.pytile-lock", folder / "tally.pytile"):
        link.unlink(missing_ok=True)
        link.symlink_to(outside)
    assert (cache.fetch(KEY, None, build), build.count, outside.read_bytes()) == (ENTRY, 1, content)
    assert "symbolic links" in caplog.text


def test_a_read_only_cache_gives_any_compilers_entries_and_the_rest_is_built(build, folder, monkeypatch, caplog):
    cache.store(KEY, ENTRY)
    age(file_of(KEY), HOUR)
    file_of(KEY).chmod(0o444)
    folder.chmod(0o555)
    monkeypatch.chdir(folder)  # the folders above it are closed to other users
    monkeypatch.setenv("PYTILE_CACHE_DIR", ".")
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # no mode stops root
    try:
        results = [(cache.fetch(key, "NVRTC 13.0", build), build.count) for key in (KEY, OTHERS[0], OTHERS[0])]
    finally:
        os.seteuid(user)
        folder.chmod(0o700)
    assert results == [(ENTRY, 0), (ENTRY, 1), (ENTRY, 2)]
    assert caplog.messages == ["pytile: cannot write to the cache in . (Permission denied)"]


def test_a_disk_that_fills_during_a_write_keeps_no_part_of_it(folder, caplog):
    large = cache.Entry(bytes(1 << 25), "", "")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, before[1]))
    try:
        assert cache.fetch(KEY, None, lambda: large) is large
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(folder.iterdir()) and "cannot write to the cache" in caplog.text


def test_the_least_recently_used_entries_go(monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "0.1")
    keys = [kind + key for kind, key in zip(["", "programs/"] * 6, OTHERS[:11], strict=False)]
    for position, key in enumerate(keys[:10]):
        store_sized(key)
        age(file_of(key), HOUR - position)
    cache.load(keys[0], None)
    store_sized(keys[10])
    assert [key for key in keys if not file_of(key).exists()] == keys[1:4]


def test_the_limit_always_holds_and_few_stores_scan(folder, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "0.5")
    scans, own_files = [], cache_space.own_files
    monkeypatch.setattr(cache_space, "own_files", lambda root: scans.append(root) or own_files(root))
    for key in OTHERS:
        store_sized(key)
        assert cache.load(key, None) and sum(file.size for file in own_files(folder)) <= 500_000
    assert len(scans) <= 6


def test_a_damaged_tally_is_counted_again(folder, monkeypatch):
    store_sized(KEY)
    age(file_of(KEY), HOUR)
    (folder / "tally.pytile").write_bytes(b"\xff")
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "0.015")
    store_sized(OTHERS[0])
    assert [file_of(key).exists() for key in (KEY, OTHERS[0])] == [False, True]


@pytest.mark.parametrize("empty", [lambda _: store_sized(KEY), cache_space.clear], ids=["evicting", "clearing"])
def test_only_pytiles_own_files_are_deleted(folder, monkeypatch, empty):
    store_sized(OTHERS[0])
    names = ["notes.txt", "notes.pytile", KEY, f"{KEY}.lock", f"programs/{KEY}", f"another cache/{KEY}.pytile"]
    for path in (folder / name for name in names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's")
        age(path, 100 * HOUR)
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "0")
    empty(folder)
    left = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert left - {"tally.pytile"} == set(names)


def test_abandoned_drafts_and_locks_are_swept_within_a_day(folder, monkeypatch):
    store_sized(KEY)
    draft, lock, fresh = (folder / f"{KEY}.{end}" for end in ("0a.pytile-draft", "pytile-lock", "0b.pytile-draft"))
    for path in (draft, lock, fresh):
        path.touch()
    tomorrow = time.time() + 25 * HOUR
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    age(fresh, 1)
    store_sized(OTHERS[0])
    assert [path.exists() for path in (draft, lock, fresh, file_of(KEY))] == [False, False, True, True]


@pytest.mark.parametrize("text", ["2G", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", text)
    with pytest.raises(PytileError, match=f"PYTILE_CACHE_LIMIT_MB is '{text}'"):
        cache.store(KEY, ENTRY)
