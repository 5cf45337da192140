"""Several devices, and two real processes on loopback."""

import functools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import distributed_worker
import numpy as np
import pytest
from synthetic_data import make_clusters

import jhash
from jhash.storage.arrays import read_orbax
from jhash.storage.versioned_directory import read_directory

ROOT = Path(__file__).parents[2]
MAIN_METHODS = "zsh,rdmfh,ucmhr,csq,transfer,aligned,fused"
ALL_MAIN_METHODS = pytest.param(MAIN_METHODS, marks=pytest.mark.thorough)


@pytest.fixture
def start_process(tmp_path):
    """Starts a script in `tmp_path`, which holds items.npz, and kills it after the test."""
    views, labels, _ = make_clusters(121)
    np.savez(tmp_path / "items.npz", **views, labels=labels)
    processes = []

    def start_script(script, *arguments, device_count=1):
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(device_count),
            "JAX_COMPILATION_CACHE_DIR": "",
        }
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, ROOT / script, *arguments]
        processes.append(subprocess.Popen(command, env=environment, cwd=tmp_path, **streams))
        return processes[-1]

    yield start_script
    for process in processes:
        process.kill()


@pytest.fixture
def start_pair(start_process):
    def start_launchers(launcher, *arguments):
        cluster = f"--coordinator={find_loopback_address()}", "--processes=2"
        script = f"launch/{launcher}.py"
        return [start_process(script, *arguments, *cluster, f"--process={i}") for i in (0, 1)]

    return start_launchers


def read_output(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output


def find_loopback_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def wait_for_checkpoint(process, workdir):
    while not (workdir / "checkpoint" / "jhash.json").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def read_checkpoint(workdir):
    """Returns the saved step and the saved objective values."""

    def read_contents(contents, manifest):
        return manifest["step"], read_orbax(contents, manifest["arrays"])[-1]

    return read_directory(workdir / "checkpoint", "checkpoint", 1, read_contents)


@functools.cache
def compute_single_device_results(method_names):
    return distributed_worker.compute_results(method_names.split(","))


def assert_matches_single_device(process, method_names):
    digest, results = json.loads(read_output(process).splitlines()[-1])
    expected_digest, expected = compute_single_device_results(method_names)
    assert digest == expected_digest
    for name, (*first_objective, score) in results.items():
        assert first_objective == pytest.approx(expected[name][:-1], rel=2e-3), name
        assert score == pytest.approx(expected[name][-1], abs=0.03)


@pytest.mark.parametrize(
    ("device_count", "method_names"),
    [
        (3, "zsh,rdmfh"),
        *(pytest.param(n, MAIN_METHODS, marks=pytest.mark.thorough) for n in (2, 3)),
    ],
)
def test_several_devices_match_a_single_device(start_process, device_count, method_names):
    arguments = "tests/distributed_worker.py", "results", method_names
    assert_matches_single_device(start_process(*arguments, device_count=device_count), method_names)


@pytest.mark.parametrize("method_names", ["rdmfh", ALL_MAIN_METHODS])
def test_two_processes_match_a_single_device(start_process, method_names):
    arguments = "tests/distributed_worker.py", "results", method_names, find_loopback_address()
    for process in [start_process(*arguments, index) for index in "01"]:
        assert_matches_single_device(process, method_names)


@pytest.mark.parametrize("method_names", ["rdmfh", ALL_MAIN_METHODS])
def test_collective_sizes_do_not_grow_with_the_row_count(start_process, method_names):
    arguments = "tests/distributed_worker.py", "collectives", method_names
    sizes = json.loads(read_output(start_process(*arguments, device_count=2)))
    assert all(large_size <= small_size for small_size, large_size in sizes), sizes


@pytest.mark.thorough
def test_launchers_on_two_processes_match_one_process(start_pair, launch, tmp_path):
    def run_pair(*arguments):
        first, second = map(read_output, start_pair(*arguments))
        assert "wrote" not in second and "mAP" not in second
        return [line for line in first.splitlines() if not line.startswith("[Gloo]")]

    run_pair("train", "--method=rdmfh", "--data=items.npz", "--workdir=run")
    run_pair("index", "--model=run", "--data=items.npz", "--index=index")
    for arguments in (
        ("search", "--index=index", "--id=7"),
        ("evaluate", "--model=run", "--data=items.npz"),
    ):
        assert run_pair(*arguments) == launch(*arguments, cwd=tmp_path).stdout.splitlines()


@pytest.mark.parametrize("killed_index", [1, pytest.param(0, marks=pytest.mark.thorough)])
def test_killed_process_is_reported_and_the_checkpoint_is_valid(start_pair, tmp_path, killed_index):
    arguments = "--method=itq", "--data=items.npz", "--set=iterations=100000", "--workdir=run"
    pair = start_pair("train", *arguments, "--checkpoint_seconds=0")
    wait_for_checkpoint(pair[0], tmp_path / "run")
    pair[killed_index].kill()
    errors = pair[1 - killed_index].communicate(timeout=150)[1]
    assert pair[1 - killed_index].returncode != 0
    assert "error: another process of this run has stopped" in errors, errors
    assert "Traceback" not in errors
    step, objective = read_checkpoint(tmp_path / "run")
    assert np.count_nonzero(objective) == step


@pytest.mark.thorough
def test_sigterm_to_one_process_checkpoints_both_and_resumes_exactly(start_pair, tmp_path):
    arguments = "train", "--method=itq", "--data=items.npz", "--set=iterations=60"
    pair = start_pair(*arguments, "--workdir=run", "--checkpoint_seconds=0")
    wait_for_checkpoint(pair[0], tmp_path / "run")
    pair[1].terminate()
    errors = [process.communicate(timeout=150)[1] for process in pair]
    assert [process.returncode for process in pair] == [143, 143], errors
    step, _ = read_checkpoint(tmp_path / "run")
    assert f"SIGTERM: saved step {step} " in errors[0]
    output, _ = map(read_output, start_pair(*arguments, "--workdir=run"))
    assert f"resumed from step {step}" in output
    list(map(read_output, start_pair(*arguments, "--workdir=uninterrupted")))
    resumed, expected = (jhash.load(tmp_path / name) for name in ("run", "uninterrupted"))
    assert resumed.compute_fingerprint() == expected.compute_fingerprint()
    np.testing.assert_array_equal(resumed.objective, expected.objective)
