import jax
import numpy as np
import pytest

from jhash.networks.resnet import _convolve_patches


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (3, 1), (7, 2)])
def test_convolve_patches_matches_lax_convolution(size, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 8, 7, 3)), rng.normal(size=(size, size, 3, 4))
    layout, padding = ("NHWC", "HWIO", "NHWC"), [(size // 2,) * 2] * 2
    expected = jax.lax.conv_general_dilated(
        x, kernel, (stride,) * 2, padding, dimension_numbers=layout, precision="highest"
    )
    actual = jax.jit(_convolve_patches, static_argnums=2)(x, kernel, stride)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
