import numpy as np

from jhash.networks.bert import _compute_relative_buckets


def test_relative_buckets_match_logarithmic_definition():
    def compute_bucket(offset):
        distance = abs(offset)
        # 8 + floor(8 * log(distance / 8) / log(16)), in integer arithmetic.
        bucket = distance if distance < 8 else min(15, 7 + (distance**2 // 64).bit_length())
        return bucket + 16 * (offset > 0)

    expected = [[compute_bucket(key - query) for key in range(140)] for query in range(140)]
    np.testing.assert_array_equal(_compute_relative_buckets(140), expected)
