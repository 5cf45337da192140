import json
import shutil

import jax
import numpy as np
import pytest

import jhash


@pytest.fixture(scope="session")
def features():
    return np.random.default_rng(0).normal(size=(64, 12)).astype(np.float32)


@pytest.fixture(scope="session")
def model(features):
    return jhash.fit(jhash.LSH(bits=16), jax.random.key(0), features)


@pytest.fixture(scope="session")
def saved_originals(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("saved")
    jhash.save(directory / "model", model)
    jhash.Index(np.zeros((99, 2), np.uint8)).save(directory / "index")
    return directory


@pytest.fixture(params=["model", "index"])
def saved(request, saved_originals, model, tmp_path):
    """A saved directory, the function that loads it, and a function that saves another version."""
    path = shutil.copytree(saved_originals / request.param, tmp_path / request.param)
    if request.param == "model":
        return path, jhash.load, lambda path: jhash.save(path, model.replace(origin="new"))
    return path, jhash.Index.load, lambda path: jhash.Index(np.ones((1, 2), np.uint8)).save(path)


@pytest.fixture
def edit_manifest():
    def update_fields(directory, **changes):
        manifest = json.loads((directory / "jhash.json").read_text()) | changes
        manifest.pop("manifest_checksum", None)
        (directory / "jhash.json").write_text(json.dumps(manifest))

    return update_fields
