"""Hugging Face's safetensors files."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from jhash.data.readers.interface import ArrayLoader
from jhash.errors import InputError

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


class SafetensorsReader:
    """Memory-mapped tensors by name."""

    suffixes = (".safetensors",)
    has_keys = True

    def matches_file(self, path: Path, header: bytes) -> bool:
        return header[4:10] == b'\0\0\0\0{"'

    def open_arrays(self, path: Path) -> dict[str, ArrayLoader]:
        import safetensors

        # The library validates the header and offsets. Its tensors are copies, so they are mapped.
        with safetensors.safe_open(path, "numpy") as tensors, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {
                key: functools.partial(_map_tensor, path, key, header[key], file.tell())
                for key in tensors.offset_keys()
            }


def _map_tensor(path: Path, key: str, entry: dict[str, Any], data_offset: int) -> np.ndarray:
    import ml_dtypes

    if (name := _DTYPES.get(entry["dtype"])) is None:
        raise InputError(f"{key} in {path} has dtype {entry['dtype']}; save it as float32")
    dtype, offset = getattr(ml_dtypes, name, name), data_offset + entry["data_offsets"][0]
    return np.memmap(path, dtype, "r", offset, tuple(entry["shape"]))
