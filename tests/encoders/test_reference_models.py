"""The larger pretrained models against stored outputs of PyTorch 2.16."""

import numpy as np
import pytest

from jhash.data.encoder_spec import get_paired_spec
from jhash.encoders import DEFAULT_JOINT_ENCODER, encode_queries

pytestmark = pytest.mark.thorough

TEXT = "A dog on a beach, at sunset!"
# The features of `waves` or `TEXT`, summed in eight equal segments. From transformers 5.27 with
# its Pillow image processors, and from sentence-transformers 6.4.
REFERENCE_SUMS = {
    ("google/siglip-base-patch16-224", "image"): (
        "0.48780 0.82803 -0.08714 0.04518 -0.21105 0.15965 -0.28338 0.47877"
    ),
    ("google/siglip-base-patch16-224", "text"): (
        "-0.24037 -0.72934 -0.16233 0.09102 0.20520 -0.06359 0.66526 0.03126"
    ),
    ("google/vit-base-patch16-224", "image"): (
        "1.29347 18.26336 -12.10613 -4.74973 4.21073 -7.43120 -5.95329 -10.59954"
    ),
    ("microsoft/resnet-50", "image"): (
        "12.67588 10.92898 6.07014 12.03104 9.57523 9.80757 8.08032 7.86980"
    ),
    ("sentence-transformers/all-mpnet-base-v2", "text"): (
        "0.16752 -0.09449 0.36380 -0.11873 -0.45398 -0.37354 0.56312 -0.13779"
    ),
    ("intfloat/e5-small-v2", "text"): (
        "-0.15992 0.32132 -0.19130 -0.07149 -0.15356 -0.04402 0.14896 0.08973"
    ),
}
E5_QUERY_SUMS = "-0.14871 0.42359 -0.31982 0.03368 -0.16692 0.04029 -0.05910 0.12347"


def assert_sums_match(features, reference_sums):
    expected = np.array(reference_sums.split(), float)
    actual = features.reshape(8, -1).sum(axis=1)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize(("name", "view"), REFERENCE_SUMS)
def test_encoder_matches_pytorch(load_hub_encoder, waves, name, view):
    encoder = load_hub_encoder(name, view)
    features = encoder([waves if view == "image" else TEXT])
    assert_sums_match(features, REFERENCE_SUMS[name, view])
    assert (get_paired_spec(encoder.spec) is not None) == (name == DEFAULT_JOINT_ENCODER)
    if "e5" in name:
        assert_sums_match(encode_queries(encoder, [TEXT]), E5_QUERY_SUMS)
    if (name, view) == (DEFAULT_JOINT_ENCODER, "text"):
        np.testing.assert_array_equal(encoder([f"<{TEXT}/>"]), features)
