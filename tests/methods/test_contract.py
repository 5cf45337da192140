"""The contract that every entry of METHODS satisfies."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from synthetic_data import compute_worst_map, make_clusters, make_small_method

import jhash
from jhash.runtime.pytree import get_field_types

VIEWS, LABELS, VECTORS = make_clusters()
KEY = jax.random.key(0)
MIN_MAP = 0.45  # Random codes score 0.28.


# The tests that compile a method again are thorough for all methods but these.
CORE_METHODS = ["zsh", "rdmfh", "ucmhr", "itq", "csq"]
DEEP_LOSSES = [
    "dpsh",
    "dsh",
    "hashnet",
    "dtsh",
    "greedyhash",
    "dpn",
    "orthohash",
    "bihalf",
    "cibhash",
    "dcmh",
    "dsph",
    "ucch",
    "dbrc",
    "udcmh",
]


def make_method(name):
    is_deep_loss = name in (*DEEP_LOSSES, "csq")
    settings = {"epochs": 6, "learning_rate": 0.01} if is_deep_loss else {}
    return make_small_method(jhash.METHODS[name], **settings)


def make_params(non_core_marks=()):
    return [
        pytest.param(
            name,
            marks=[
                pytest.mark.xdist_group(name),
                *(() if name in CORE_METHODS else non_core_marks),
            ],
        )
        for name in jhash.METHODS
    ]


@pytest.fixture(scope="module", params=make_params())
def method(request):
    return make_method(request.param)


@pytest.fixture(scope="module")
def model(method):
    return jhash.fit(method, KEY, VIEWS, LABELS, VECTORS)


def get_float_fields(method):
    return [name for name, hint in get_field_types(type(method)).items() if hint is float]


def test_fit_learns_synthetic_classes(method, model):
    assert compute_worst_map(model, VIEWS, LABELS) > MIN_MAP
    assert model.objective.shape == (method.steps,)
    assert getattr(jhash, type(method).__name__) is type(method)
    for codes in model.codes.values():
        assert (codes.shape, codes.dtype) == ((120, 2), np.uint8)


@pytest.mark.parametrize("name", make_params([pytest.mark.thorough]))
def test_fit_runs_under_jit_and_vmap_over_seeds_and_penalties(name):
    method = make_method(name)
    model = jhash.fit(method, KEY, VIEWS, LABELS, VECTORS)
    keys = jnp.stack([KEY, jax.random.key(1), KEY])
    methods = jax.tree.map(lambda value: jnp.array([value, value, 0.9 * value]), method)
    fit = jax.vmap(jhash.fit, in_axes=(0, 0, None, None, None))
    models = jax.jit(fit)(methods, keys, VIEWS, LABELS, VECTORS)
    unstacked = [jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], models) for i in range(3)]
    assert min(compute_worst_map(single, VIEWS, LABELS) for single in unstacked) > MIN_MAP
    np.testing.assert_allclose(
        unstacked[0].objective[:1], model.objective[:1], rtol=0.02, atol=1e-3
    )
    if get_float_fields(method):
        assert unstacked[2].compute_fingerprint() != unstacked[0].compute_fingerprint() or (
            (unstacked[2].objective != unstacked[0].objective).any()
        )


def test_new_seeds_data_and_penalties_compile_nothing(method, model, caplog):
    changed = method.replace(
        **{name: 0.9 * getattr(method, name) for name in get_float_fields(method)}
    )
    key = jax.random.key(2)
    with jax.log_compiles():
        jhash.fit(changed, key, *make_clusters(seed=1))
    assert not [record.message for record in caplog.records]


def test_project_has_finite_gradient(model):
    def sum_projections(views):
        return sum(jhash.project(model, views[view], view).sum() for view in model.hashers)

    with_zero_row = {view: np.r_[rows[:3], 0 * rows[:1]] for view, rows in VIEWS.items()}
    gradient = jax.jit(jax.grad(sum_projections))(with_zero_row)
    assert all(np.isfinite(part).all() for part in gradient.values())
    assert np.any(gradient["image"])


def test_code_does_not_depend_on_its_batch(model):
    for view in model.hashers:
        codes = jhash.encode(model, VIEWS[view], view)
        np.testing.assert_array_equal(jhash.encode(model, VIEWS[view][70:100], view), codes[70:100])


def test_model_is_unchanged_by_save_and_load(model, tmp_path):
    jhash.save(tmp_path / "model", model)
    loaded = jhash.load(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    jax.tree.map(np.testing.assert_array_equal, loaded, model)


@pytest.mark.parametrize("name", make_params([pytest.mark.thorough]))
def test_fit_lowers_to_gpu_and_tpu_at_full_precision(name):
    method = make_method(name)

    def fit_and_project(key, views, labels, vectors):
        model = jhash.fit(method, key, views, labels, vectors)
        return jhash.project(model, views["image"], "image")

    export = jax.export.export(jax.jit(fit_and_project), platforms=["cuda", "tpu"])
    module = export(KEY, VIEWS, LABELS, VECTORS).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*f32", module)
    assert products
    assert not [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]


def add_degenerate_rows_and_columns(rows):
    rows = rows.copy()
    rows[:, 0], rows[:, 1], rows[:, 2] = 0, 3, rows[:, 3]
    rows[1:6], rows[40:42] = rows[0], 0
    return rows


@pytest.mark.parametrize(
    "transform",
    [
        lambda rows: rows * np.float32(1e-6),
        lambda rows: rows * np.float32(1e6),
        lambda rows: rows.astype(np.float64) + 1e4,
        lambda rows: np.round(rows * 100).astype(np.int64),
        add_degenerate_rows_and_columns,
    ],
    ids=["tiny", "huge", "offset", "integer", "degenerate"],
)
def test_fit_handles_ill_conditioned_features(method, transform):
    views = {view: transform(rows) for view, rows in VIEWS.items()}
    model = jhash.fit(method, KEY, views, LABELS, VECTORS)
    assert compute_worst_map(model, views, LABELS) > MIN_MAP


def test_fit_handles_unlabelled_items_singleton_class_and_multi_label_items(method):
    views, labels, vectors = make_clusters(multi_label=True)
    partial_labels = labels.copy()
    partial_labels[::10] = False
    partial_labels[:-1, 3] = False
    model = jhash.fit(method, KEY, views, partial_labels, vectors)
    random_baseline = np.mean(labels.astype(int) @ labels.T > 0)
    assert compute_worst_map(model, views, labels) > random_baseline + 0.05


@pytest.mark.parametrize(("rows", "bits"), [(8, 19), (120, 1)], ids=["few_rows", "one_bit"])
@pytest.mark.thorough
def test_fit_handles_few_rows_in_x64_and_one_bit(method, rows, bits, recwarn):
    views, labels, vectors = make_clusters(rows, classes=2, widths=(7, 5))
    if bits == 1 and isinstance(method, jhash.CIBHash):
        # It has no labels. Its loss gains log 2 from any balanced split, but loses 2 / temperature
        # for each bit that an augmentation flips, so balance is optimal only without dropout.
        model = jhash.fit(method.replace(bits=1, input_dropout=0.0), KEY, views)
        assert 0.2 < np.mean(jhash.encode(model, views["image"]) > 0) < 0.8
        return
    with jax.enable_x64(rows == 8):
        model = jhash.fit(method.replace(bits=bits), KEY, views, labels, vectors)
        score = compute_worst_map(model, views, labels)
    # With two classes and one bit, a random initialisation gives both classes the same sign half of
    # the time. Discrete updates, and the quantisation terms of DPSH, DSH and DTSH, cannot leave
    # that fixed point. No bound on the score holds for every seed, so `fit` must warn instead.
    has_warned = bits == 1 and any("near chance" in str(record.message) for record in recwarn)
    assert has_warned or score > 0.7
