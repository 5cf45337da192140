import jax
import numpy as np
import pytest

import jhash
from jhash import layers


def test_fingerprint_depends_on_layer_types_shapes_and_views_but_not_codes(model):
    def compute_fingerprint(view, *hasher):
        return model.replace(hashers={view: hasher}).compute_fingerprint()

    values = np.ones(4, np.float32)
    fingerprints = [
        compute_fingerprint("image", layers.Centre(values)),
        compute_fingerprint("image", layers.Scale(values)),
        compute_fingerprint("image", layers.Scale(values), layers.Relu()),
        compute_fingerprint("image", layers.Scale(values.reshape(1, 4))),
        compute_fingerprint("text", layers.Scale(values)),
    ]
    assert len(set(fingerprints)) == len(fingerprints)
    assert model.replace(codes={"a": values}).compute_fingerprint() == model.compute_fingerprint()


def test_single_item_gives_a_result_without_the_batch_axis(model, features):
    codes = jhash.encode(model, features)
    for item in features[3], features[3].tolist():
        np.testing.assert_array_equal(jhash.encode(model, item), codes[3], strict=True)
    np.testing.assert_array_equal(jax.vmap(lambda row: jhash.encode(model, row))(features), codes)
    assert jhash.project(model, features[3]).shape == (16,)


def test_reconstruct_vectors_applies_the_decoder_and_validates_codes(model, features):
    weights = np.arange(48, dtype=np.float32).reshape(16, 3)
    model = model.replace(decoders={"image": (layers.Affine.linear(weights),)})
    codes = jhash.encode(model, features)
    expected = (2.0 * np.unpackbits(codes, axis=1) - 1) @ weights
    np.testing.assert_array_equal(jhash.reconstruct_vectors(model, codes), expected)
    np.testing.assert_array_equal(jhash.reconstruct_vectors(model, codes[0]), expected[0])
    for invalid_codes in codes[:, :1], codes.astype(float):
        with pytest.raises(jhash.InputError, match=r"expected uint8 with shape \(n, 2\)"):
            jhash.reconstruct_vectors(model, invalid_codes)


@pytest.mark.thorough
def test_annealed_codes_do_not_depend_on_batch_size():
    rows = np.random.default_rng(0).normal(size=(512, 96)).astype(np.float32)
    model = jhash.fit(jhash.Additive(bits=128, iterations=1), jax.random.key(0), rows)
    expected = jhash.project(model, rows)
    for size in 1, 8:
        actual = [jhash.project(model, rows[start : start + size]) for start in range(0, 256, size)]
        np.testing.assert_array_equal(np.concatenate(actual), expected[:256])
