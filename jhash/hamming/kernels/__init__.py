"""Kernels that compute the minimum Hamming distance in each block of codes."""

from jhash.hamming.kernels.bit_plane import BitPlaneKernel
from jhash.hamming.kernels.interface import SearchKernel
from jhash.hamming.kernels.matmul import MatmulKernel
from jhash.hamming.kernels.mosaic_gpu import MosaicGpuKernel
from jhash.hamming.kernels.popcount import PopcountKernel

# In order of preference. "popcount" supports every segment, so later ones run only on request.
KERNELS: dict[str, SearchKernel] = {
    "bit_plane": BitPlaneKernel(),
    "matmul": MatmulKernel(),
    "popcount": PopcountKernel(),
    "mosaic_gpu": MosaicGpuKernel(),
}


def select_kernel(
    platform: str, bit_count: int, capacity: int, preferred: SearchKernel | None = None
) -> SearchKernel:
    """Returns `preferred` if it supports the segment, and else the first of `KERNELS` that does."""
    candidates = [*KERNELS.values()] if preferred is None else [preferred, *KERNELS.values()]
    return next(one for one in candidates if one.supports_segment(platform, bit_count, capacity))
