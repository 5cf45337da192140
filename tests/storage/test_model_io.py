import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhash
from jhash import layers, model_io

FIXTURES = Path(__file__).parents[1] / "formats"
FIXTURE_ROWS = np.sin(np.arange(24, dtype=np.float32)).reshape(4, 6)
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


class Nested(layers.Layer):
    weights: Any
    shape: tuple[tuple[int, ...], ...] = ((1, 2), (3,))
    mode: str | None = None


def test_save_and_load_preserve_nested_trees_static_fields_and_dtypes(model, tmp_path, monkeypatch):
    monkeypatch.setitem(layers.LAYERS, "Nested", Nested)
    weights = {
        "tuple": (np.arange(6).reshape(2, 3).T, [np.array(True), None], {}),
        "keys": {2: jnp.ones(3, jnp.bfloat16), 10: np.zeros((0, 4), np.int8)},
        "layer": layers.Scale(np.array(2 + 1j)),
    }
    original = model.replace(decoders={"image": (Nested(weights, mode="a"), Nested(2.5))})
    jhash.save(tmp_path, original)
    loaded = jhash.load(tmp_path)
    assert jax.tree.structure(loaded) == jax.tree.structure(original)
    for actual, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(original), strict=True):
        np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)
    assert loaded.compute_fingerprint() == original.compute_fingerprint()


@pytest.mark.parametrize(
    ("layer", "message"),
    [(Nested(1.0), "the layer Nested cannot be saved"), (layers.Scale("2"), "holds a str")],
)
def test_save_rejects_a_layer_that_could_not_be_loaded(model, tmp_path, layer, message):
    with pytest.raises(jhash.InputError, match=message):
        jhash.save(tmp_path / "model", model.replace(hashers={"image": (layer,)}))
    assert not list(tmp_path.iterdir())


def test_load_imports_neither_orbax_nor_flax(saved_originals):
    code = "import sys, jhash; jhash.load(sys.argv[1]); print({'orbax', 'flax'} & {*sys.modules})"
    output = subprocess.check_output([sys.executable, "-c", code, saved_originals / "model"])
    assert output.strip() == b"set()"


@pytest.mark.parametrize("version", range(1, model_io.MODEL_FORMAT + 1))
def test_load_rejects_a_manifest_that_claims_a_huge_array(tmp_path, edit_manifest, version):
    path = shutil.copytree(FIXTURES / f"model-{version}", tmp_path / "model")
    edit_manifest(path, arrays=[["float32", [10**7, 10**7]]])
    with pytest.raises(jhash.InputError, match="GB"):
        jhash.load(path)


@pytest.mark.parametrize("version", range(1, model_io.MODEL_FORMAT + 1))
def test_stored_model_format_opens(tmp_path, version):
    model = jhash.load(shutil.copytree(FIXTURES / f"model-{version}", tmp_path / "run[1]*"))
    projections = jhash.project(model, FIXTURE_ROWS, "text")
    np.testing.assert_allclose(projections, EXPECTED["projections"], atol=1e-5)
    assert model.codes["image"].tolist() == EXPECTED["learned"]


@pytest.mark.parametrize("version", [1, 2])
def test_stored_index_format_opens(version):
    index = jhash.Index.load(FIXTURES / f"index-{version}")
    queries = jhash.encode(index.model, FIXTURE_ROWS, "text")
    assert index.search(queries)[1].tolist() == EXPECTED["hits"]
    assert index.lookup(["é"])["caption"].tolist() == ["third"]
