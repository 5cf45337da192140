"""Pure operations for building methods. All support `jit`, `vmap` and `grad`."""

from jhash.ops.bits import pack, relaxed_sign, sign, straight_through_sign, unpack
from jhash.ops.blocks import map_over_blocks, sum_over_blocks
from jhash.ops.dcc import dcc
from jhash.ops.graphs import Graph, compute_neighbour_weights, knn_graph, nearest_rows
from jhash.ops.kernels import rbf_anchors, rbf_features, squared_distances
from jhash.ops.precision import precise
from jhash.ops.procrustes import polar, procrustes, random_orthogonal
from jhash.ops.quantization import leading_eigenvectors, quantization_step
from jhash.ops.ranking import ranking_loss
from jhash.ops.ridge import (
    leave_one_out_penalty,
    ridge,
    ridge_factor,
    ridge_from_codes,
    ridge_solve,
)
from jhash.ops.rows import sample_rows, unit_length
from jhash.ops.similarity import cosine, fuse_similarities, graph_convolution
from jhash.ops.sparse_coding import bounded_least_squares, lasso
from jhash.ops.spectral import extend_directions, laplacian
from jhash.ops.sylvester import label_laplacian, solve_label_sylvester, solve_sylvester

__all__ = [
    "Graph",
    "bounded_least_squares",
    "compute_neighbour_weights",
    "cosine",
    "dcc",
    "extend_directions",
    "fuse_similarities",
    "graph_convolution",
    "knn_graph",
    "label_laplacian",
    "laplacian",
    "lasso",
    "leading_eigenvectors",
    "leave_one_out_penalty",
    "map_over_blocks",
    "nearest_rows",
    "pack",
    "polar",
    "precise",
    "procrustes",
    "quantization_step",
    "random_orthogonal",
    "ranking_loss",
    "rbf_anchors",
    "rbf_features",
    "relaxed_sign",
    "ridge",
    "ridge_factor",
    "ridge_from_codes",
    "ridge_solve",
    "sample_rows",
    "sign",
    "solve_label_sylvester",
    "solve_sylvester",
    "squared_distances",
    "straight_through_sign",
    "sum_over_blocks",
    "unit_length",
    "unpack",
]
