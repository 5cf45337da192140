"""The sign search, initial codebooks and scale quantiser of additive codes."""

import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import brentq

from jhash.ops import codebooks, scale_codes, sign_search


@jax.jit
def search_signs(vectors, codebook):
    gram = codebook @ codebook.T
    schedule = sign_search.build_schedule(gram, 14)

    def search_tile(tile):
        return sign_search.search_signs(codebook @ tile.T, gram, schedule).T

    return 2.0 * (sign_search.map_tiles(search_tile, vectors) > 0) - 1


def compute_errors(vectors, signs, codebook):
    return np.sum((vectors - np.asarray(signs) @ codebook) ** 2, axis=-1)


def test_search_signs_is_near_the_exhaustive_optimum():
    rng = np.random.default_rng(0)
    codebook = rng.standard_normal((10, 12), np.float32) / 4
    vectors = rng.standard_normal((200, 12), np.float32)
    all_signs = np.array([*itertools.product((-1, 1), repeat=10)])
    optimum = compute_errors(vectors[:, None], all_signs, codebook).min(1)
    errors = compute_errors(vectors, search_signs(vectors, codebook), codebook)
    assert errors.mean() < 1.02 * optimum.mean()


def test_search_signs_recovers_the_signs_of_exact_sums_in_uneven_blocks():
    rng = np.random.default_rng(0)
    codebook = rng.standard_normal((37, 74), np.float32)
    signs = rng.choice(np.float32([-1, 1]), (130, 37))
    assert np.any(np.sign(signs @ codebook @ codebook.T) != signs)
    np.testing.assert_array_equal(search_signs(signs @ codebook, codebook), signs)


@pytest.mark.parametrize("bit_count", [1, 7, 60])
def test_water_level_spends_exactly_the_bits(bit_count):
    variances = 1 / np.arange(1, 21) ** 2

    def count_excess_bits(level):
        return np.maximum(np.log2(variances / level), 0).sum() / 2 - bit_count

    level = codebooks.compute_water_level(variances, bit_count)
    np.testing.assert_allclose(level, brentq(count_excess_bits, 1e-9, 1), rtol=1e-4)


def test_codebook_of_one_stage_has_the_water_filling_covariance():
    variances = np.float32(1 / np.arange(1, 21))
    codebook = codebooks.build_staged_codebook(jax.random.key(0), variances, 20, ())
    expected = np.maximum(variances - codebooks.compute_water_level(variances, 20), 0)
    np.testing.assert_allclose(codebook.T @ codebook, np.diag(expected), atol=1e-5)


def test_selected_level_minimises_its_objective():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((50, 9)) * rng.uniform(0.5, 2, (50, 1))
    decoded, queries = 0.6 * rows + rng.normal(0, 0.3, (2, 50, 9))
    mean, levels = rng.standard_normal(9), rng.uniform([1, -0.2], [2.5, 0.2], (8, 2))
    pairs = (
        (queries, rows),
        (queries, decoded),
        (queries, mean),
        (rows, decoded),
        (decoded, decoded),
    )
    terms = scale_codes.ScaleTerms(*(np.vecdot(*pair) for pair in pairs))
    objectives = [
        np.vecdot(queries, rows - scale * decoded - factor * mean) ** 2
        + 0.7 * np.sum((1.3 * rows - scale * decoded) ** 2, axis=1)
        for scale, factor in levels
    ]
    selected = scale_codes.select_levels(terms, levels, np.array([0.7, 1.3]))
    np.testing.assert_array_equal(selected, np.argmin(objectives, axis=0))


def test_gaussian_levels_are_near_the_lloyd_max_quantiser():
    values = np.random.default_rng(0).normal(2, 0.5, 20_000).astype(np.float32)
    levels = np.asarray(scale_codes.build_gaussian_levels(values, 3))
    # The optimal quantiser with 8 levels leaves 0.0345 of the variance (Max, 1960).
    assert np.mean(np.min((values[:, None] - levels) ** 2, axis=1)) < 0.04 * values.var()


@pytest.mark.parametrize("bit_count", [0, 3])
def test_level_indices_round_trip_through_signs(bit_count):
    indices = np.arange(2**bit_count, dtype=np.uint8)
    signs = scale_codes.convert_indices_to_signs(indices, len(indices))
    np.testing.assert_array_equal(signs > 0, np.unpackbits(indices[:, None], 1)[:, 8 - bit_count :])
    np.testing.assert_array_equal(scale_codes.convert_signs_to_indices(signs), indices)
