"""The binary batches of CIFAR-10 and CIFAR-100."""

from pathlib import Path

import numpy as np

from jhash.data.readers.interface import ArrayLoader
from jhash.errors import InputError

_PIXEL_BYTES = 3 * 32 * 32
# The class count of each label byte at the start of a record.
_LABEL_LAYOUTS = ({"labels": 10}, {"coarse_labels": 20, "labels": 100})


class CifarReader:
    """Records of one or two label bytes, followed by the red, green and blue 32 x 32 planes."""

    suffixes = (".bin",)

    def matches_file(self, path: Path, header: bytes) -> bool:
        return False  # The format has no signature.

    def open_arrays(self, path: Path) -> dict[str, ArrayLoader]:
        data = np.asarray(np.memmap(path, np.uint8, "r"))
        for class_counts in _LABEL_LAYOUTS:
            label_bytes = len(class_counts)
            if len(data) % (label_bytes + _PIXEL_BYTES):
                continue
            records = data.reshape(-1, label_bytes + _PIXEL_BYTES)
            if (records[:, :label_bytes] < list(class_counts.values())).all():
                pixels = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                arrays = {"image": pixels} | dict(zip(class_counts, records.T, strict=False))
                return {key: array.copy for key, array in arrays.items()}
        raise InputError(
            f"{path} is truncated or in an unknown format: a .bin file must be a CIFAR batch, "
            f"whose records have {_PIXEL_BYTES + 1} or {_PIXEL_BYTES + 2} bytes"
        )
