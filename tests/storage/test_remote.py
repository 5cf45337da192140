"""Bucket URLs, against moto's S3-compatible server on loopback. No test opens a gs:// URL."""

import importlib.util
import os
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest

import jhash
from jhash.storage import atomic_write
from jhash.storage.paths import get_local_path, resolve_path
from jhash.storage.remote import RemotePath
from jhash.storage.versioned_directory import ConcurrentWriteError, read_directory, write_directory

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
            "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()  # A cached client keeps its endpoint.
        yield s3fs.S3FileSystem(use_listings_cache=False)
        s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def bucket(s3_server, tmp_path, monkeypatch):
    name = uuid.uuid4().hex
    s3_server.mkdir(name)
    monkeypatch.chdir(tmp_path)
    yield resolve_path(f"s3://{name}")
    assert not list(tmp_path.iterdir())


def write_value(path, value):
    with write_directory(path, "value", 1, {}) as contents:
        (contents / "value").write_text(value)


def read_value(path):
    return read_directory(path, "value", 1, lambda contents, _: (contents / "value").read_text())


def list_names(path):
    return [entry.name for entry in path.iterdir()]


def test_resolve_path_parses_urls_without_a_connection():
    assert str(resolve_path(Path("gs://bucket/run/")) / "model") == "gs://bucket/run/model"
    assert resolve_path("s3://bucket/a.npy").with_suffix(".csv") == RemotePath("s3", "bucket/a.csv")
    assert resolve_path("~$report.csv") == Path("~$report.csv")
    for path, message in ("s3://", "no bucket"), ("az://a/b", "unsupported"), ("", "path is ''"):
        with pytest.raises(jhash.InputError, match=message):
            resolve_path(path)


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run"])
def test_url_without_the_extra_is_rejected_with_the_install_command(monkeypatch, url):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(jhash.InputError, match=r'pip install "jhash\[cloud\]"'):
        resolve_path(url)


@pytest.mark.parametrize("name", ["run", "run[1]*? #é"])
def test_model_and_index_round_trip(bucket, model, features, name):
    codes, run = jhash.encode(model, features), bucket / name
    for row_count in 5, 9:
        jhash.save(f"{run}/model", model)
        jhash.Index(codes[:row_count], model=model).save(f"{run}/index")
        np.testing.assert_array_equal(jhash.Index.load(f"{run}/index").codes, codes[:row_count])
    assert jhash.load(str(run)).compute_fingerprint() == model.compute_fingerprint()
    assert len(list_names(run / "index")) == 2
    assert len(list((run / "index").get_cache_path().iterdir())) == 1
    with pytest.raises(jhash.InputError, match="exists and is not a jhash model"):
        jhash.save(run, model)


def test_checkpoint_resumes_and_remove_keeps_other_objects(bucket, features):
    def fit():
        checkpoints = jhash.Checkpoints(f"{bucket}/run", seconds=0)
        method = jhash.ITQ(bits=8, iterations=1)
        return jhash.fit(method, jax.random.key(0), features, checkpoints=checkpoints), checkpoints

    (first, _), (second, checkpoints) = fit(), fit()
    assert checkpoints.resumed_step == 1
    assert first.compute_fingerprint() == second.compute_fingerprint()
    atomic_write.write_text(bucket / "run/notes.txt", "user file")
    checkpoints.remove()
    assert list_names(bucket / "run") == ["notes.txt"]


@pytest.mark.parametrize("is_first_save", [True, False])
def test_server_rejects_the_later_of_two_concurrent_commits(bucket, monkeypatch, is_first_save):
    if not is_first_save:
        write_value(bucket, "old")
    write_if_version = RemotePath.write_if_version

    def commit_after_other_writer(*arguments):
        monkeypatch.setattr(RemotePath, "write_if_version", write_if_version)
        write_value(bucket, "winner")
        write_if_version(*arguments)

    monkeypatch.setattr(RemotePath, "write_if_version", commit_after_other_writer)
    with pytest.raises(ConcurrentWriteError):
        write_value(bucket, "loser")
    assert read_value(bucket) == "winner"
    assert len(list_names(bucket)) == 2


@pytest.mark.parametrize("failing_method", ["upload", "write_if_version"])
def test_failed_save_preserves_previous_version_and_is_cleaned_up(bucket, failing_method):
    def raise_connection_error(*_):
        raise OSError("connection reset")

    write_value(bucket, "old")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="reset"):
        patch.setattr(RemotePath, failing_method, raise_connection_error)
        write_value(bucket, "lost")
    assert read_value(bucket) == "old"
    write_value(bucket, "new")
    assert len(list_names(bucket)) == 2


def test_read_repairs_a_corrupt_cache_and_rejects_a_corrupt_object(bucket):
    write_value(bucket, "abc")
    assert read_value(bucket) == "abc"
    (cached,) = bucket.get_cache_path().rglob("value")
    cached.write_text("abd")
    assert read_value(bucket) == "abc"
    atomic_write.write_text(bucket / cached.parent.name / "value", "abd")
    with pytest.raises(jhash.InputError, match="checksum mismatch in value"):
        read_value(bucket)


def test_local_copy_of_a_prefix_follows_its_objects(bucket):
    def read_local_copy():
        directory = get_local_path(f"{bucket}/data")
        return {p.relative_to(directory).as_posix(): p.read_text() for p in directory.rglob("*.t")}

    for name in "data/a.t", "data/b/c.t", "data/d.t", "data-other/e.t":
        atomic_write.write_text(bucket / name, "1")
    assert read_local_copy() == {"a.t": "1", "b/c.t": "1", "d.t": "1"}
    inode = get_local_path(bucket / "data/d.t").stat().st_ino
    atomic_write.write_text(bucket / "data/a.t", "2")
    (bucket / "data/b/c.t").unlink()
    assert read_local_copy() == {"a.t": "2", "d.t": "1"}
    assert get_local_path(bucket / "data/d.t").stat().st_ino == inode


def test_missing_object_and_bucket_are_reported_by_url(bucket):
    with pytest.raises(jhash.InputError, match=f"{bucket}/absent does not exist"):
        get_local_path(bucket / "absent")
    with pytest.raises(jhash.InputError, match=f"there is no model at {bucket}/absent"):
        jhash.load(bucket / "absent")
    with pytest.raises(jhash.InputError, match="cannot write s3://absent-bucket/run"):
        atomic_write.check_writable("s3://absent-bucket/run")


@pytest.mark.thorough
def test_launchers_read_and_write_a_bucket(bucket, launch):
    launch("train", "--method=itq", "--bits=8", f"--workdir={bucket}/train")
    assert list_names(bucket / "train") == ["model", "results.json", "tensorboard"]
    launch("index", f"--model={bucket}/train", f"--index={bucket}/index")
    launch("search", f"--index={bucket}/index", "--id=🍎", f"--output={bucket}/hits.csv")
    assert "🍎" in (bucket / "hits.csv").read_text()
    arguments = "--methods=itq", "--bits=8", "--seeds=1", "--plots=convergence"
    launch("sweep", *arguments, f"--workdir={bucket}/sweep")
    assert "0 done now" in launch("sweep", *arguments, f"--workdir={bucket}/sweep").stdout
    assert {"table.tex", "convergence.pdf", "runs"} <= set(list_names(bucket / "sweep"))


def test_data_files_load_from_a_bucket(bucket):
    vectors = np.arange(12.0).reshape(4, 3)
    jhash.save_dataset(f"{bucket}/set.npz", jhash.Dataset({"text": vectors}))
    for shard in (0, 1):
        with atomic_write.open_atomic_file(bucket / f"shards/{shard}.npy") as file:
            np.save(file, vectors[2 * shard : 2 * shard + 2])
    atomic_write.write_text(bucket / "labels.csv", "label\ncat\ndog\ncat\ndog\n")
    for image in ("shards", "shards/*.npy", "set.npz:text"):
        data = jhash.load_dataset(
            f"{bucket}/set.npz", image=f"{bucket}/{image}", labels=f"{bucket}/labels.csv"
        )
        np.testing.assert_array_equal(data.views["image"], vectors)
        assert data.class_names.tolist() == ["cat", "dog"]
    with pytest.raises(jhash.InputError, match="does not exist"):
        jhash.load_dataset(f"{bucket}/missing.npz")
