"""HDF5 files, including MATLAB's MAT 7.3. This is the only module that imports h5py."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jhash.data.readers import interface
from jhash.data.readers.interface import ArrayLoader
from jhash.data.readers.matlab import convert_cell_array, make_object_error
from jhash.errors import InputError

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# A user block of a power-of-two size may precede the signature.
_SIGNATURE_OFFSETS = (0, 512, 1024, 2048, 4096)
_MAX_KEYS = 1_000_000


class Hdf5Reader:
    """Datasets by path, such as "group/name". MATLAB arrays have the shape that MATLAB shows."""

    suffixes = (".h5", ".hdf5", ".hdf", ".he5")
    has_keys = True

    def matches_file(self, path: Path, header: bytes) -> bool:
        has_signature = any(header.startswith(_SIGNATURE, start) for start in _SIGNATURE_OFFSETS)
        return header.startswith(b"MATLAB 7.3") or (has_signature and header[:2] != b"PK")

    def open_arrays(self, path: Path) -> dict[str, ArrayLoader]:
        try:
            import h5py
        except ImportError:
            raise InputError(
                f"{path} is HDF5 or MAT 7.3, which needs h5py, and Python "
                f"{sys.version_info[0]}.{sys.version_info[1]} has none installed (h5py has no "
                "wheel for 3.15); run pip install h5py on Python 3.14, or save the file as .npz "
                "or with MATLAB's -v7"
            ) from None

        loaders: dict[str, ArrayLoader] = {}
        with h5py.File(path) as file:
            for count, key in enumerate(_list_keys(file, "", ())):
                if count == _MAX_KEYS:
                    raise InputError(f"{path} has over {_MAX_KEYS:,} keys; stack them into arrays")
                loaders[key] = functools.partial(_read_key, path, key)
            if "distance" in file.attrs:  # The metric of an ann-benchmarks file.
                loaders.setdefault("distance", functools.partial(np.array, file.attrs["distance"]))
        return loaders


def _list_keys(group: Any, prefix: str, ancestors: tuple[Any, ...]) -> Iterator[str]:
    import h5py

    ancestors = (*ancestors, group.id)
    for name in group:
        if name.startswith("#"):  # MATLAB keeps the entries of cell arrays in "#refs#".
            continue
        is_external = isinstance(group.get(name, getlink=True), h5py.ExternalLink)
        node = None if is_external else group.get(name)
        if not isinstance(node, h5py.Group) or "MATLAB_sparse" in node.attrs:
            yield prefix + name
        elif node.id not in ancestors:
            yield from _list_keys(node, f"{prefix}{name}/", ancestors)


def _read_key(path: Path, key: str) -> Any:
    import h5py

    with path.open("rb") as raw_file:
        is_matlab = raw_file.read(6) == b"MATLAB"
    with h5py.File(path) as file:
        link = file.get(key, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise InputError(
                f"{key} in {path} links to another file; name it as {link.filename}:"
                f"{link.path.lstrip('/')}"
            )
        if (node := file.get(key)) is None:
            raise InputError(f"{key} in {path} links to {link.path}, which does not exist")
        return _convert_node(node, path, key, is_matlab)


def _convert_node(node: Any, path: Path, key: str, is_matlab: bool) -> Any:
    import h5py

    convert = functools.partial(_convert_node, path=path, key=key, is_matlab=is_matlab)
    matlab_class = np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()
    if "MATLAB_object_decode" in node.attrs:
        raise make_object_error(path, key)
    if "MATLAB_sparse" in node.attrs:
        import scipy.sparse

        data, rows, starts = (
            _read_dataset(node[name], path, key).ravel() if name in node else np.zeros(0, int)
            for name in ("data", "ir", "jc")
        )
        shape = (int(node.attrs["MATLAB_sparse"]), len(starts) - 1)
        return interface.convert_to_dense(path, scipy.sparse.csc_array((data, rows, starts), shape))
    if isinstance(node, h5py.Group):
        return {name: convert(child) for name, child in node.items()}
    if node.attrs.get("MATLAB_empty") or node.shape is None:
        return np.zeros(0)
    array = _read_dataset(node, path, key)
    if h5py.check_ref_dtype(node.dtype):
        return convert_cell_array([convert(node.file[ref]) for ref in array.flat], array.T.shape)
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    if array.dtype == object and len({len(row) for row in array.flat}) == 1:
        return np.stack(list(array.flat))  # Variable-length rows that all have one length.
    if matlab_class == "char":
        rows = np.atleast_2d(array.T)
        return np.array([row.astype("<u2").tobytes().decode("utf-16le").rstrip() for row in rows])
    if matlab_class == "logical":
        array = array.view(bool)
    return array.T if is_matlab or matlab_class else array


def _read_dataset(node: Any, path: Path, key: str) -> np.ndarray:
    import h5py

    # HDF5 fills in zeros for the missing files of a virtual dataset.
    if node.is_virtual or node.external or node.file.filename != str(path):
        raise InputError(f"{key} in {path} is stored in other files; name those, or copy it in")
    is_large = node.nbytes > interface.LARGE_BYTES and node.dtype.kind in "biuf"
    if is_large and (offset := node.id.get_offset()):
        return np.memmap(path, node.dtype, "r", offset, node.shape)
    interface.check_array_size(path, node.shape, node.dtype.itemsize)
    if h5py.check_string_dtype(node.dtype):
        return np.array(node.asstr("utf-8", "surrogateescape")[()], str)
    return np.asarray(node[()])
