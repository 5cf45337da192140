"""mAP at the size of NUS-WIDE, beside NumPy and PyTorch under the same tie rule."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.special

import jhash
from benchmarks import inputs
from benchmarks.timing import Comparison, compare
from jhash.runtime.threads import CORE_COUNT

type Case = tuple[np.ndarray, ...]


def compute_index_precision(distances: np.ndarray, is_relevant: np.ndarray) -> float:
    """Average precision with index ties, by a radix sort."""
    ranks = np.flatnonzero(is_relevant[np.argsort(distances, kind="stable")]) + 1
    return np.mean(np.arange(1, len(ranks) + 1) / ranks) if len(ranks) else 0.0


def compute_expected_precision(distances: np.ndarray, is_relevant: np.ndarray) -> float:
    """Average precision with expected ties, by one `bincount` and He et al.'s closed form."""
    counts = np.bincount(2 * distances + is_relevant, minlength=130).reshape(-1, 2)
    sizes, hits = counts.sum(1), counts[:, 1]
    before, hits_before = sizes.cumsum() - sizes, hits.cumsum() - hits
    slope = (hits - 1) / np.maximum(sizes - 1, 1) * (sizes > 1)
    harmonic = scipy.special.digamma(before + sizes + 1) - scipy.special.digamma(before + 1)
    sums = slope * sizes + (hits_before + 1 - slope * (before + 1)) * harmonic
    return (hits / np.maximum(sizes, 1) * sums).sum() / max(hits.sum(), 1)


def compute_numpy_map(case: Case, score: Callable[[np.ndarray, np.ndarray], float]) -> float:
    """Popcounts of 64-bit words, labels as bit masks, and one thread for each core."""
    queries, codes = (part.view(np.uint64).ravel() for part in case[:2])
    masks = [(part @ (1 << np.arange(part.shape[1]))).astype(np.uint32) for part in case[2:]]

    def score_query(query: np.uint64, mask: np.uint32) -> float:
        return score(np.bitwise_count(codes ^ query), (masks[1] & mask) != 0)

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        return float(np.mean(list(pool.map(score_query, queries, masks[0]))))


def compute_torch_map(case: Case, device: str) -> float:
    """mAP with index ties by stable sorts of 8-bit distances, 256 queries at a time."""
    import torch

    queries, codes = (
        2 * torch.tensor(np.unpackbits(part, axis=1), device=device).half() - 1 for part in case[:2]
    )
    query_labels, labels = (torch.tensor(part, device=device).half() for part in case[2:])
    ranks, precisions = torch.arange(1, len(codes) + 1, device=device), []
    for batch, batch_labels in zip(queries.split(256), query_labels.split(256), strict=True):
        order = torch.sort((-batch @ codes.T).to(torch.int8), stable=True).indices
        is_relevant = (batch_labels @ labels.T > 0).gather(1, order)
        hits = is_relevant.cumsum(1, dtype=torch.float32)
        precisions.append((is_relevant * hits / ranks).sum(1) / hits[:, -1].clamp(min=1))
    return torch.cat(precisions).mean().item()


def run() -> Iterator[Comparison]:
    case, name = inputs.make_nuswide_ranking()
    for ties, score in ("expected", compute_expected_precision), ("index", compute_index_precision):
        yield compare(
            f"mAP, 2100 x 188,000, {name}, {ties} ties",
            lambda ties=ties: jhash.mean_average_precision(*case, ties=ties),
            {"NumPy": lambda score=score: compute_numpy_map(case, score)},
            lambda ours, peer_result: abs(ours - peer_result) < 1e-6,
            thread_counts=[1],
        )
