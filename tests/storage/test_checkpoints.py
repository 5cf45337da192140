import json
import shutil
import signal
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhash

KEY = jax.random.key(0)
FIXTURES = Path(__file__).parents[1] / "formats" / "checkpoint-1"
VIEWS = {
    "image": (np.arange(96) ** 2 % 17).astype(np.float32).reshape(16, 6),
    "text": (np.arange(64) ** 2 % 13).astype(np.float32).reshape(16, 4),
}


class RandomWalk(jhash.Method):
    """Its state holds typed PRNG keys of two implementations."""

    iterations: int = 4
    scale: float = 1.0

    def init(self, key, data):
        weights = jnp.zeros((data.only_view()[1].shape[1], self.bits))
        return data.only_view()[1].mean(0), (key, jax.random.key(1, impl="rbg"), weights)

    def step(self, problem, state):
        keys = [jax.random.split(key) for key in state[:2]]
        noise = sum(jax.random.normal(pair[0], state[2].shape) for pair in keys)
        return (keys[0][1], keys[1][1], state[2] + self.scale * noise), noise.sum()

    def finish(self, problem, state):
        hasher = jhash.layers.Centre(problem), jhash.layers.Affine.linear(state[2])
        return jhash.Model({"image": hasher})


METHOD = RandomWalk(bits=16)


class Interrupted(Exception):
    pass


def interrupt_after_first_step(steps):
    yield from steps[:1]
    raise Interrupted


def send_sigterm(steps):
    signal.raise_signal(signal.SIGTERM)
    yield from steps


def fit(path, method=METHOD, key=KEY, rows=VIEWS["image"], seconds=0, progress=iter):
    checkpoints = jhash.Checkpoints(path, seconds)
    return jhash.fit(method, key, rows, checkpoints=checkpoints, progress=progress), checkpoints


def assert_resumes_to_uninterrupted_model(path, method=METHOD):
    resumed, checkpoints = fit(path, method, seconds=60)
    expected = jhash.fit(method, KEY, VIEWS["image"])
    assert checkpoints.resumed_step == 1
    assert resumed.compute_fingerprint() == expected.compute_fingerprint()
    np.testing.assert_array_equal(resumed.objective, expected.objective)


def test_resume_matches_uninterrupted_run_and_rejects_another_run(tmp_path):
    path = tmp_path / "run[1]"
    with pytest.raises(Interrupted):
        fit(path, progress=interrupt_after_first_step)
    for changes, name in [
        ({"method": METHOD.replace(scale=0.5)}, "scale"),
        ({"key": jax.random.key(1)}, "seed"),
        ({"rows": VIEWS["image"][::-1]}, "data"),
    ]:
        with pytest.raises(jhash.InputError, match=f"a run with another {name}"):
            fit(path, **changes)
    assert_resumes_to_uninterrupted_model(path)


def test_resume_assumes_the_default_of_a_hyperparameter_that_was_added(tmp_path, edit_manifest):
    with pytest.raises(Interrupted):
        fit(tmp_path, progress=interrupt_after_first_step)
    run = json.loads((tmp_path / "jhash.json").read_text())["run"]
    edit_manifest(tmp_path, run={name: run[name] for name in run if name != "scale"})
    with pytest.raises(jhash.InputError, match="another scale"):
        fit(tmp_path, METHOD.replace(scale=0.5))
    assert_resumes_to_uninterrupted_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "hyperparameters"),
    [
        ("itq", {"iterations": 3}),
        ("ucmhr", {"epochs": 3, "batch": 8, "hidden": 8, "gcn_hidden": 4}),
    ],
)
def test_stored_checkpoint_format_1_resumes(tmp_path, name, hyperparameters):
    method = jhash.METHODS[name](bits=4, **hyperparameters)
    path = shutil.copytree(FIXTURES / name, tmp_path / name)
    rows = VIEWS if name == "ucmhr" else VIEWS["image"]
    model, checkpoints = fit(path, method, rows=rows, seconds=60)
    assert checkpoints.resumed_step == 1
    expected = json.loads((FIXTURES / "objectives.json").read_text())[name]
    np.testing.assert_allclose(model.objective, expected, rtol=1e-4)


@pytest.mark.thorough
def test_method_with_a_network_resumes_and_rejects_another_network(tmp_path):
    def fit_network(activation, **options):
        method = jhash.CSQ(bits=8, epochs=2, networks=(nn.Sequential([nn.Dense(4), activation]),))
        return jhash.fit(method, KEY, VIEWS["image"], np.arange(16) % 2, **options)

    checkpoints = jhash.Checkpoints(tmp_path, seconds=0)
    with pytest.raises(Interrupted):
        fit_network(nn.relu, checkpoints=checkpoints, progress=interrupt_after_first_step)
    with pytest.raises(jhash.InputError, match="another networks"):
        fit_network(nn.tanh, checkpoints=checkpoints)
    resumed = fit_network(nn.relu, checkpoints=checkpoints)
    assert checkpoints.resumed_step == 1
    assert resumed.compute_fingerprint() == fit_network(nn.relu).compute_fingerprint()


def test_remove_deletes_only_the_checkpoint(tmp_path):
    model, checkpoints = fit(tmp_path)
    jhash.save(tmp_path / "model", model)
    (tmp_path / "notes.txt").write_text("user file")
    checkpoints.remove()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "notes.txt"]


def test_sigterm_saves_a_checkpoint_and_exits(tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        fit(tmp_path, seconds=3600, progress=send_sigterm)
    assert exit_info.value.code == 143
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_resumes_to_uninterrupted_model(tmp_path)


def test_sigterm_reaches_the_programs_handler_after_the_save(tmp_path):
    observations = []
    signal.signal(signal.SIGTERM, lambda *_: observations.append(any(tmp_path.iterdir())))
    try:
        fit(tmp_path, seconds=3600, progress=send_sigterm)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert observations == [True]
