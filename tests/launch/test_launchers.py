"""Runs the launchers as subprocesses, as a user does."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.io
from synthetic_data import make_clusters

import jhash

ROOT = Path(__file__).parents[2]
VIEWS, LABELS, _ = make_clusters()


def read_scores(workdir):
    return json.loads((workdir / "results.json").read_text())["scores"]


def test_demo_prints_and_saves_the_zero_shot_score(launch, tmp_path):
    output = launch("train", "--method=zsh", f"--workdir={tmp_path}").stdout
    score, held_out = read_scores(tmp_path)
    assert score["map"] > 10 * score["chance"] and held_out["codes"] == "held_out"
    for text in "zero-shot protocol", "full ranking, expected ties", f"{score['map']:.4f}", "->":
        assert text in output
    data, model = jhash.load_dataset(), jhash.load(tmp_path / "model")
    split = jhash.data.make_split(data, "zero-shot")
    codes = jhash.encode(model, data.views["image"])
    ranking = [
        array[rows] for array in (codes, data.labels) for rows in (split.query, split.database)
    ]
    assert jhash.mean_average_precision(*ranking) == pytest.approx(score["map"], abs=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--method=zhs"], "unknown method 'zhs'; choose from "),
        (["train", "--unseen=dragons"], "unknown class 'dragons'"),
        (["train", "--bits=0"], "bits"),
        (["train", "--exclude_train", "false"], "unexpected argument 'false'"),
        (["train", "--bits=16,32"], "give one whole number"),
        (["evaluate", "--codes=a", "--query_codes=b", "--queries=5"], "--queries does not go"),
        (["evaluate"], "give either --model"),
    ],
)
def test_invalid_arguments_print_one_error_line(launch, arguments, message):
    assert message in launch(*arguments, fails=True)


@pytest.mark.parametrize("name", ["embed", "train", "sweep", "index", "search", "evaluate"])
def test_help_does_not_import_jax_and_every_flag_is_documented(launch, name):
    process = launch(name, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert " jax" not in process.stderr
    reference = (ROOT / "docs" / "launchers.md").read_text()
    flags = [line.strip() for line in process.stdout.splitlines() if line.startswith("  --")]
    assert flags
    assert not [flag for flag in flags if f"`{flag}`" not in reference]


def test_user_method_trains_and_evaluates_on_its_own_split(launch, tmp_path):
    def run(*arguments, fails=False):
        return launch(*arguments, "--data=items.npz", "--top_k=40", cwd=tmp_path, fails=fails)

    np.savez(tmp_path / "items.npz", **VIEWS)
    method = f"--method={ROOT / 'examples' / 'new_method.py'}"
    run("train", method, "--bits=16", "--seed=3", "--workdir=run")
    assert read_scores(tmp_path / "run")[0]["neighbour_recall"] > 0.6
    run("evaluate", "--model=run", "--workdir=evaluation")
    assert read_scores(tmp_path / "evaluation") == read_scores(tmp_path / "run")
    assert "was trained on" in run("evaluate", "--model=run", "--seed=0", fails=True)


def test_evaluate_scores_codes_from_another_framework(launch, tmp_path):
    signs = np.where(np.arange(8) < np.arange(8)[:, None], -1.0, 1.0)[:, :7]
    scipy.io.savemat(tmp_path / "db.mat", {"B": signs.T})  # Items as columns.
    np.save(tmp_path / "q.npy", signs[:1] > 0)
    np.savetxt(tmp_path / "db.txt", [1, 2, 1, 2, 2, 1, 1, 1])
    np.save(tmp_path / "ql.npy", [1])
    files = "--query_codes=q.npy", "--codes=db.mat", "--query_labels=ql.npy", "--labels=db.txt"
    assert f"{113 / 168:.8f}" in launch("evaluate", *files, cwd=tmp_path).stdout
    for name, first_id in ("zero.txt", 0), ("one.txt", 1):
        np.savetxt(tmp_path / name, np.arange(8) % 3 + first_id)
    with pytest.raises(jhash.InputError, match="counts from 0 and the other from 1"):
        jhash.data.read_scoring_files([tmp_path / "db.mat"] * 2, list(tmp_path.glob("[zo]*.txt")))


def test_train_resumes_after_sigkill_and_sigint(launch, tmp_path):
    np.savez(tmp_path / "items.npz", image=VIEWS["image"], labels=LABELS)
    arguments = ["--method=itq", "--bits=8", "--data=items.npz", "--set=iterations=30000"]
    arguments.append("--workdir=run")

    def send_signal_after_checkpoint(signal_number):
        manifest = tmp_path / "run" / "checkpoint" / "jhash.json"
        previous = manifest.exists() and manifest.read_text()
        command = [sys.executable, ROOT / "launch" / "train.py", *arguments]
        process = subprocess.Popen(
            [*command, "--checkpoint_seconds=0"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
        )
        while process.poll() is None and (manifest.exists() and manifest.read_text()) == previous:
            time.sleep(0.005)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=10)[1]
        assert process.returncode == -signal_number

    send_signal_after_checkpoint(signal.SIGKILL)
    send_signal_after_checkpoint(signal.SIGINT)
    assert "resumed from step" in launch("train", *arguments, cwd=tmp_path).stdout
    data = jhash.load_dataset(tmp_path / "items.npz")
    method = jhash.ITQ(bits=8, iterations=30_000)
    uninterrupted = jhash.fit(method, jax.random.key(0), data.views["image"][data.train])
    resumed = jhash.load(tmp_path / "run")
    assert resumed.compute_fingerprint() == uninterrupted.compute_fingerprint()
    np.testing.assert_array_equal(resumed.objective, uninterrupted.objective)
    assert not (tmp_path / "run" / "checkpoint").exists()
