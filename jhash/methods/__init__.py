"""The hashing methods, one in each module."""

import importlib
from collections.abc import Iterator, Mapping

from jhash.training.method import Method

# Each method's module in this package, and its class.
_CLASS_PATHS = {
    # Our own.
    "transfer": "transfer.Transfer",
    "aligned": "aligned.Aligned",
    "fused": "fused.Fused",
    "additive": "additive.Additive",
    # The three papers.
    "zsh": "zsh.ZSH",
    "rdmfh": "rdmfh.RDMFH",
    "ucmhr": "ucmhr.UCMHR",
    "ucmhr_paper": "ucmhr.UCMHRPaper",
    # One view.
    "lsh": "lsh.LSH",
    "itq": "itq.ITQ",
    "sdh": "sdh.SDH",
    "ksh": "ksh.KSH",
    "lfh": "lfh.LFH",
    "cosdish": "cosdish.COSDISH",
    "imh_manifold": "imh_manifold.IMHManifold",
    # Two views, no labels.
    "cvh": "cvh.CVH",
    "imh": "imh.IMH",
    "cmfh": "cmfh.CMFH",
    "lssh": "lssh.LSSH",
    "rfdh": "rfdh.RFDH",
    "fsh": "fsh.FSH",
    "cre": "cre.CRE",
    "djsrh": "djsrh.DJSRH",
    "dgcpn": "dgcpn.DGCPN",
    # Two views, with labels.
    "smfh": "smfh.SMFH",
    "scratch": "scratch.SCRATCH",
    "dch": "dch.DCH",
    "scm": "scm.SCM",
    "rmvh": "rmvh.RMVH",
    "dlfh": "dlfh.DLFH",
    # Deep, one view.
    "dpsh": "dpsh.DPSH",
    "dsh": "dsh.DSH",
    "hashnet": "hashnet.HashNet",
    "dtsh": "dtsh.DTSH",
    "greedyhash": "greedyhash.GreedyHash",
    "csq": "csq.CSQ",
    "dpn": "dpn.DPN",
    "orthohash": "orthohash.OrthoHash",
    "bihalf": "bihalf.BiHalf",
    "cibhash": "cibhash.CIBHash",
    # Deep, two views.
    "dcmh": "dcmh.DCMH",
    "dsph": "dsph.DSPH",
    "ucch": "ucch.UCCH",
    "dbrc": "dbrc.DBRC",
    "udcmh": "udcmh.UDCMH",
}


class _MethodTable(Mapping[str, type[Method]]):
    """Imports a method's module on lookup, so that a shallow method never imports flax."""

    def __getitem__(self, name: str) -> type[Method]:
        module_name, class_name = _CLASS_PATHS[name].split(".")
        return getattr(importlib.import_module(f"{__name__}.{module_name}"), class_name)

    def __contains__(self, name: object) -> bool:
        return name in _CLASS_PATHS

    def __iter__(self) -> Iterator[str]:
        return iter(_CLASS_PATHS)

    def __len__(self) -> int:
        return len(_CLASS_PATHS)

    def __repr__(self) -> str:
        return f"METHODS({', '.join(self)})"


METHODS: Mapping[str, type[Method]] = _MethodTable()
