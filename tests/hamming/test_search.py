import jax
import numpy as np
import pytest

import jhash
from jhash.hamming import searcher, segment, top_k
from jhash.hamming.kernels import KERNELS, bit_plane
from jhash.hamming.searcher import create_searcher

pytestmark = pytest.mark.optimized


@pytest.fixture(autouse=True)
def limit_direct_scan(monkeypatch):
    """Lets small arrays reach the compiled kernels."""
    monkeypatch.setattr("jhash.hamming.direct_scan.MAX_WORD_PAIRS", 2**15)


def make_codes(rng, row_count, byte_count, clustered=False):
    codes = rng.integers(0, 256, (row_count, byte_count), dtype=np.uint8)
    if not clustered:
        return codes
    # Five centres with a few flipped bits, sorted by centre: many ties, as in learned codes.
    noise = np.packbits(rng.random((row_count, 8 * byte_count)) < 0.02, axis=1)
    return codes[np.arange(row_count) * min(row_count, 5) // row_count] ^ noise


def search_by_sorting(queries, codes, k, row_mask=None):
    rows = np.arange(len(codes)) if row_mask is None else np.flatnonzero(row_mask)
    distances = np.bitwise_count(queries[:, None] ^ codes[rows]).sum(2)
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, axis=1), rows[order]


def assert_top_k_exact(result, queries, codes, k, row_mask=None):
    for actual, expected in zip(
        result, search_by_sorting(queries, codes, k, row_mask), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def assert_radius_exact(result, queries, codes, radius, row_mask=None):
    distances, rows = search_by_sorting(queries, codes, len(codes), row_mask)
    is_within = distances <= radius
    np.testing.assert_array_equal(result.distances, distances[is_within])
    np.testing.assert_array_equal(result.rows, rows[is_within])
    np.testing.assert_array_equal(result.ends, is_within.sum(1).cumsum())


def test_pack_sets_bits_only_for_positive_values():
    assert jhash.pack([[0.0, -0.0, 1, -1]]).tolist() == [[0b0010_0000]]
    assert jax.jit(jhash.pack)(np.array([[0.0, -0.0, 1, -1]])).tolist() == [[0b0010_0000]]
    assert jhash.pack([[-1] * 4 + [1] * 4]).tolist() == [[0x0F]]
    with pytest.raises(jhash.InputError, match="NaN"):
        jhash.pack([[1, np.nan]])


@pytest.mark.parametrize("bits", [1, 10, 33])
def test_pack_matches_numpy_and_opposite_codes_differ_in_every_bit(bits):
    values = np.random.default_rng(bits).normal(size=(4, bits))
    codes = jhash.pack(values)
    np.testing.assert_array_equal(codes, np.packbits(values > 0, axis=1))
    np.testing.assert_array_equal(jhash.unpack(codes, bits), np.sign(values))
    assert jhash.search(jhash.pack(-values[:1]), codes[:1])[0].item() == bits


def test_search_reads_uint8_values_as_packed_bytes():
    distances, rows = jhash.search(np.uint8([[0, 0]]), np.uint8([[255, 0], [1, 1]]), k=5)
    assert (distances.tolist(), rows.tolist()) == ([[2, 8]], [[1, 0]])


@pytest.mark.parametrize(
    ("row_count", "byte_count", "ks", "vector_popcount"),
    [
        (3, 1, [5], True),
        (1001, 5, [1, 17], False),
        (6000, 6, [10, 100, 5000], False),
        (70_001, 2, [3, 40], False),
        (66_003, 8, [10, 1000, 9000], True),
        (66_003, 8, [10, 1000, 9000], False),
        (5003, 32, [20], False),
        (17_001, 36, [20], True),
        (17_001, 36, [20], False),
        (9001, 96, [7, 20], False),
    ],
)
def test_search_matches_stable_argsort(monkeypatch, row_count, byte_count, ks, vector_popcount):
    monkeypatch.setattr("jhash.runtime.devices.has_vector_popcount", lambda: vector_popcount)
    rng = np.random.default_rng(row_count)
    for clustered in (False, True):
        codes = make_codes(rng, row_count, byte_count, clustered)
        extremes = np.uint8([[0] * byte_count, [255] * byte_count])
        queries = np.r_[extremes, codes[-1:], ~codes[:1], make_codes(rng, 5, byte_count)]
        database, radius = create_searcher(codes), 3 * byte_count
        for k in ks:
            assert_top_k_exact(database.search_top_k(queries, k), queries, codes, k)
        assert_radius_exact(database.search_radius(queries, radius), queries, codes, radius)


@pytest.mark.parametrize(("name", "byte_count"), [("bit_plane", 4), ("popcount", 9)])
def test_row_mask_is_exact_at_any_selectivity(monkeypatch, name, byte_count):
    monkeypatch.setattr("jhash.runtime.devices.has_vector_popcount", lambda: False)
    rng = np.random.default_rng(0)
    codes = make_codes(rng, 20_003, byte_count, clustered=True)
    queries, database = codes[::4000], create_searcher(codes, KERNELS[name])
    for fraction in (0, 2e-4, 0.03, 0.5, 0.999):
        mask = rng.random(len(codes)) < fraction
        for k in (10, 1000):
            assert_top_k_exact(database.search_top_k(queries, k, mask), queries, codes, k, mask)
        assert_radius_exact(database.search_radius(queries, 2, mask), queries, codes, 2, mask)


@pytest.mark.parametrize("byte_count", [1, 8, 28, 31, 33])
def test_direct_scan_is_exact_and_compiles_nothing(byte_count, caplog):
    rng = np.random.default_rng(byte_count)
    codes, mask = make_codes(rng, 2003, byte_count, clustered=True), rng.random(2003) < 0.3
    database = create_searcher(codes)
    with jax.log_compiles():
        for queries in (~codes[:1], codes[::700]):
            for k, row_mask in (1, None), (90, None), (3000, None), (10, mask), (3000, mask):
                result = database.search_top_k(queries, k, row_mask)
                assert_top_k_exact(result, queries, codes, k, row_mask)
                assert (result.distances.dtype, result.rows.dtype) == (np.int32, np.int64)
    assert not caplog.records


def test_update_codes_scans_appended_rows_and_leaves_old_searcher_unchanged(monkeypatch):
    rng = np.random.default_rng(0)
    codes, mask = make_codes(rng, 40_100, 4), rng.random(40_100) < 0.5
    queries, old = codes[-1:], create_searcher(codes[:40_000])
    old.search_top_k(queries, 5)
    with monkeypatch.context() as patch:
        patch.delattr(segment, "build_segment")
        new = old.update_codes(codes, 40_000)
        for row_mask in (None, mask, np.arange(40_100) < 39_000):
            assert_top_k_exact(new.search_top_k(queries, 5, row_mask), queries, codes, 5, row_mask)
    assert_top_k_exact(old.search_top_k(queries, 5), queries, codes[:40_000], 5)
    edited = np.r_[codes[:7], queries, codes[8:]]
    assert_top_k_exact(new.update_codes(edited, 7).search_top_k(queries, 5), queries, edited, 5)


def test_segments_merge_with_ties_in_row_order(monkeypatch):
    monkeypatch.setattr(searcher, "_MAX_SEGMENT_ROWS", {"cpu": 256, "accelerator": 256})
    codes = make_codes(np.random.default_rng(0), 1027, 1, clustered=True)
    for k in (5, 2000):
        assert_top_k_exact(jhash.search(codes[::7], codes, k), codes[::7], codes, k)


def test_row_indices_exceed_32_bits():
    row_count, codes = 2**31 + 7, np.uint8([[15], [7], [3], [1], [0]])
    built = segment.build_segment(codes, jax.local_devices()[0])
    segments = {range(5): built, range(row_count - 5, row_count): built}
    database = searcher.DeviceSearcher(np.broadcast_to(codes[0], (row_count, 1)), None, segments)
    database._build_segments = lambda: segments
    assert database.search_top_k(codes[-1:], 3).rows.tolist() == [[4, row_count - 1, 3]]
    assert database.search_radius(codes[-1:], 0).rows.tolist() == [4, row_count - 1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernel is for CPUs")
def test_bit_plane_adders_compile_to_one_fusion_at_maximum_length():
    kernel, bit_count = KERNELS["bit_plane"], bit_plane._MAX_BITS
    words = np.zeros((2**14, bit_count // 32), np.uint32)
    tiles = jax.eval_shape(lambda words: kernel.build_tiles(words, bit_count), words)
    function = jax.jit(lambda *arrays: kernel.compute_block_minima(*arrays, 9, bit_count, None))
    computations = function.lower(words[:4], tiles).compile().as_text().split("\n\n")
    assert sum(text.count(" xor(") > 20 for text in computations) == 1


def test_values_of_k_share_compilations():
    rounded = [searcher._round_up_k(k) for k in range(1, 5001)]
    assert all(k <= size <= max(2 * k, 10) for k, size in enumerate(rounded, 1))
    assert set(rounded[:20]) == {10, 20}


@pytest.mark.parametrize(("name", "byte_count"), [("popcount", 8), ("matmul", 33)])
def test_accelerator_code_path_is_exact_on_any_platform(monkeypatch, name, byte_count):
    monkeypatch.setattr("jhash.runtime.devices.get_device_kind", lambda: "accelerator")
    monkeypatch.setattr(segment, "select_kernel", lambda *_: KERNELS[name])
    rng = np.random.default_rng(0)
    codes = make_codes(rng, 4500, byte_count, clustered=True)
    for mask in (None, rng.random(4500) < 0.1):
        result = create_searcher(codes).search_top_k(codes[::300], 20, mask)
        assert_top_k_exact(result, codes[::300], codes, 20, mask)


@pytest.mark.parametrize(("dtype", "k"), [(np.uint8, 17), (np.uint16, 333), (np.uint8, 1001)])
def test_counting_selection_matches_stable_argsort(monkeypatch, dtype, k):
    monkeypatch.setattr("jhash.runtime.devices.get_device_kind", lambda: "accelerator")
    maximum = np.iinfo(dtype).max
    low, high = np.array([[0, 0, 0, maximum - 1], [1, 4, maximum, maximum + 1]])[..., None]
    values = np.random.default_rng(0).integers(low, high, (4, 1001)).astype(dtype)
    _, indices = jax.jit(lambda values: top_k.select_top_k(values, k))(values)
    np.testing.assert_array_equal(indices, np.argsort(values, axis=1, kind="stable")[:, :k])


def test_search_works_under_jit_and_vmap_and_lowers_to_accelerators():
    rng = np.random.default_rng(0)
    codes, queries = make_codes(rng, 5001, 5, clustered=True), make_codes(rng, 6, 5)
    search = jax.jit(jax.vmap(lambda batch, codes: jhash.search(batch, codes, 2), (0, None)))
    result = search(queries.reshape(2, 3, 5), codes)
    assert_top_k_exact([part.reshape(6, 2) for part in result], queries, codes, 2)
    exported = jax.export.export(search, platforms=["cuda", "tpu"])(queries[None], codes)
    assert "popcnt" in exported.mlir_module()


def test_search_is_exact_with_x64():
    codes = make_codes(np.random.default_rng(0), 5000, 3)
    with jax.enable_x64(True):
        assert_top_k_exact(jhash.search(codes[:9], codes, 4), codes[:9], codes, 4)


def test_search_returns_empty_result_for_empty_database_or_queries():
    codes = np.zeros((3, 2), np.uint8)
    assert jhash.search(codes, codes[:0])[1].shape == (3, 0)
    assert jhash.search(codes[:0], codes)[1].shape == (0, 3)
    assert jhash.Index(codes).radius_search(codes[:0], 1) == ([], [])


@pytest.mark.parametrize(
    ("queries", "k", "message"),
    [
        (np.ones((1, 2)), 1, "float64 of shape .* pass packed uint8"),
        (np.ones((1, 1, 2), np.uint8), 1, r"shape \(1, 1, 2\)"),
        (np.ones((1, 3), np.uint8), 1, "3 bytes each and the database's have 2"),
        (np.ones((1, 2), np.uint8), 0, "k is 0"),
        (np.ones((1, 2), np.uint8), True, "k is True"),
    ],
)
def test_search_rejects_invalid_arguments(queries, k, message):
    with pytest.raises(jhash.InputError, match=message):
        jhash.search(queries, np.zeros((3, 2), np.uint8), k)
