import os
import resource
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jhash
from jhash.storage import atomic_write
from jhash.storage.locking import lock_directory
from jhash.storage.versioned_directory import (
    ConcurrentWriteError,
    get_revision,
    read_directory,
    remove_directory,
    write_directory,
)


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def write_value(path, value, **options):
    with write_directory(path, "value", 1, {}, **options) as contents:
        (contents / "value").write_text(str(value))
    return contents.name


def read_value(path):
    return read_directory(path, "value", 1, lambda path, _: int((path / "value").read_text()))


def test_save_replaces_only_its_own_kind(saved, tmp_path, saved_originals):
    path, _, save = saved
    (path / "notes.txt").write_text("user file")
    save(path)
    assert len(list(path.iterdir())) == 3
    (tmp_path / "thesis.tex").write_text("user file")
    before = read_files(tmp_path) | read_files(saved_originals)
    other_kind = saved_originals / ("index" if path.name == "model" else "model")
    for foreign_path in tmp_path, tmp_path / "thesis.tex", other_kind:
        with pytest.raises(jhash.InputError, match=f"exists and is not a jhash {path.name}"):
            save(foreign_path)
    assert read_files(tmp_path) | read_files(saved_originals) == before


def test_save_preserves_previous_version_when_disk_is_full(saved, monkeypatch):
    path, _, save = saved
    before = read_files(path.parent)

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(atomic_write, "write_text", raise_disk_full)
    for target in path, path.parent / "new" / "nested":
        with pytest.raises(OSError, match="No space"):
            save(target)
    assert read_files(path.parent) == before


def test_truncated_npy_write_preserves_previous_version(tmp_path):
    write_value(tmp_path / "saved", 1)
    np.save(tmp_path / "array.npy", np.zeros(1))
    before = read_files(tmp_path)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The file needs 80,128 bytes, so only the last buffered write fails.
    resource.setrlimit(resource.RLIMIT_FSIZE, (80_000, limit[1]))
    try:
        with pytest.raises(OSError), write_directory(tmp_path / "saved", "value", 1, {}) as path:
            np.save(path / "array.npy", np.zeros(10_000))
        with pytest.raises(OSError), atomic_write.open_atomic_file(tmp_path / "array.npy") as file:
            np.save(file, np.zeros(10_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert read_files(tmp_path) == before


def test_save_synchronises_files_and_directories_before_the_manifest(tmp_path, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced_inodes.append(os.fstat(fd).st_ino))
    contents = tmp_path / write_value(tmp_path, 1)
    commit = synced_inodes.index((tmp_path / "jhash.json").stat().st_ino)
    expected = {path.stat().st_ino for path in (contents / "value", contents, tmp_path)}
    assert expected <= set(synced_inodes[:commit])
    assert tmp_path.stat().st_ino in synced_inodes[commit:]


def test_load_rejects_a_flipped_bit_in_any_file(saved):
    path, load, _ = saved
    for file in filter(Path.is_file, path.glob("contents-*/**/*")):
        original = file.read_bytes()
        file.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
        with pytest.raises(jhash.InputError, match=f"checksum mismatch in .*{file.name}"):
            load(path)
        file.write_bytes(original)
    manifest = path / "jhash.json"
    manifest.write_text(manifest.read_text().replace(": 16", ": 17").replace(": 99", ": 98"))
    with pytest.raises(jhash.InputError, match="checksum mismatch in jhash"):
        load(path)


def test_load_rejects_truncated_newer_and_foreign_directories(saved, edit_manifest):
    path, load, _ = saved
    for file in filter(Path.is_file, path.glob("contents-*/**/*")):
        file.write_bytes(file.read_bytes()[:-9])
    for changes, message in [
        ({}, "is corrupt or incomplete"),
        ({"checksums": {}}, "is corrupt or incomplete"),
        ({"version": 99}, r"format 99, and this jhash reads up to \d; upgrade"),
        ({"kind": "checkpoint"}, "is a jhash checkpoint"),
        ({"contents": "../elsewhere"}, "is not a jhash"),
    ]:
        edit_manifest(path, **changes)
        with pytest.raises(jhash.InputError, match=f"{path}.*{message}"):
            load(path)


@pytest.mark.parametrize("name", [".", "run[1]", "a*?#%20", "~/saved", os.fsdecode(b"caf\xe9")])
def test_save_and_load_accept_special_paths(saved, tmp_path, monkeypatch, name):
    _, load, save = saved
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path))
    for _ in range(2):
        save(name)
        load(name)
    assert Path(name).expanduser().joinpath("jhash.json").exists()
    assert not Path("~").exists()


def test_write_rejects_an_unexpected_revision(tmp_path):
    first = write_value(tmp_path, 1, expected_revision=None)
    second = write_value(tmp_path, 2, expected_revision=first)
    for stale_revision in first, None:
        with pytest.raises(ConcurrentWriteError):
            write_value(tmp_path, 3, expected_revision=stale_revision)
    assert (read_value(tmp_path), get_revision(tmp_path, "value")) == (2, second)


def test_read_retries_when_a_save_deletes_its_revision(tmp_path):
    write_value(tmp_path, 1)
    pending_values = [3, 2]

    def read_after_save(contents, _):
        if pending_values:
            write_value(tmp_path, pending_values.pop())
        return (contents / "value").read_text()

    assert read_directory(tmp_path, "value", 1, read_after_save) == "3"


def test_lock_serialises_read_modify_write_between_threads(tmp_path):
    write_value(tmp_path, 0)
    barrier = threading.Barrier(4)

    def increment(_):
        barrier.wait()
        for _ in range(5):
            with lock_directory(tmp_path):
                write_value(tmp_path, read_value(tmp_path) + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(4)))
    assert read_value(tmp_path) == 20
    assert len(list(tmp_path.iterdir())) == 2


def test_load_under_a_lock_reports_a_missing_directory_and_creates_nothing(tmp_path):
    with pytest.raises(jhash.InputError, match="there is no value"), lock_directory(tmp_path / "a"):
        read_value(tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_remove_deletes_only_files_of_its_kind(tmp_path):
    write_value(tmp_path / "shared", 1)
    write_value(tmp_path / "alone", 1)
    (tmp_path / "shared" / "contents-list.txt").write_text("user file")
    remove_directory(tmp_path / "shared", "checkpoint")
    assert read_value(tmp_path / "shared") == 1
    for name in "shared", "alone", "absent":
        remove_directory(tmp_path / name, "value")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["contents-list.txt", "shared"]


def test_atomic_file_preserves_permissions_and_removes_leftovers(tmp_path):
    target = tmp_path / "hits.csv"
    target.touch(0o600)
    for leftover in ".hits.csv.partial", ".hits.csv.lock":
        (tmp_path / leftover).touch()
    atomic_write.write_text(target, os.fsdecode(b"caf\xe9"))
    assert read_files(tmp_path) == {target: rb"caf\udce9"}
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_atomic_file_writes_through_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit((tmp_path / "pipe").read_text)
        atomic_write.write_text(tmp_path / "pipe", "hits")
    assert received.result() == "hits"


def test_old_or_new_index_opens_after_sigkill_in_each_of_100_saves(tmp_path):
    command = [sys.executable, Path(__file__).with_name("kill_worker.py"), tmp_path / "index"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    old_count, new_count, leftover_count = map(int, result.stdout.split())
    assert old_count + new_count == 100
    assert min(old_count, leftover_count) > 0
    assert len(list((tmp_path / "index").iterdir())) == 2
