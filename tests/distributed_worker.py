"""Run by test_distributed.py on several devices or processes. Prints its results as JSON."""

import hashlib
import json
import math
import re
import sys

import jax
import numpy as np
from synthetic_data import compute_worst_map, make_clusters, make_small_method

import jhash
from jhash.training import loop as training
from jhash.training.input_validation import build_training_set
from jhash.training.sharding import RowSharding

ROW_COUNT = 1001  # Neither 2 nor 3 divides it.
COLLECTIVE_PATTERN = (
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def measure_largest_collective(method, row_count):
    """Returns the largest number of values that one collective of training transfers."""
    layout, key = RowSharding.build_for_devices(jax.devices(), row_count), jax.random.key(0)
    inputs = build_training_set(method, *make_clusters(row_count))
    data = training.read_training_set(inputs, layout)
    initialize = training.initialize_loop.trace(method, key, data, layout).lower().compile()
    problem, loop = initialize(method, key, data)
    traces = [training.finish_model.trace(method, problem, loop, {}, layout)]
    if method.steps:
        traces.append(training.run_chunk.trace(method, problem, loop, 0, 1, layout))
    programs = [initialize, *(trace.lower().compile() for trace in traces)]
    results = re.findall(COLLECTIVE_PATTERN, "".join(program.as_text() for program in programs))
    shapes = re.findall(r"\[([\d,]*)\]", "".join(results))
    return max(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


def compute_results(method_names):
    """Returns a digest of searches and metrics, and each method's first objective and mAP."""
    views, labels, class_vectors = make_clusters(ROW_COUNT, multi_label=True)
    codes = np.packbits(views["image"] > 0, axis=1)
    queries = codes[:9]
    exact_results = {
        "search": [part.tolist() for k in (5, 2000) for part in jhash.search(queries, codes, k)],
        "one_item": jhash.search(codes[:2], codes[:1], 5)[1].tolist(),
        "radius": [part.tolist() for part in jhash.Index(codes).radius_search(codes[:3], 2)[1]],
        "map": [
            jhash.mean_average_precision(queries, codes, labels[:9], labels, k, ties)
            for k in (50, None)
            for ties in ("expected", "index")
        ],
    }
    training_results = {}
    for name in method_names:
        method = make_small_method(jhash.METHODS[name])
        method = method.replace(epochs=2) if name in ("ucmhr", "csq") else method
        key = jax.random.key(0)
        model = jhash.fit(method, key, views, labels, class_vectors, devices=jax.devices())
        assert all(len(view_codes) == ROW_COUNT for view_codes in model.codes.values())
        score = compute_worst_map(model, views, labels)
        training_results[name] = [*model.objective[:1].tolist(), score]
    return hashlib.sha256(json.dumps(exact_results).encode()).hexdigest(), training_results


def main(task, method_names, coordinator=None, process=None):
    if coordinator:
        jhash.hosts.join(coordinator, 2, int(process))
    if task == "results":
        return compute_results(method_names.split(","))
    methods = [make_small_method(jhash.METHODS[name]) for name in method_names.split(",")]
    return [[measure_largest_collective(m, count) for count in (30_001, 90_001)] for m in methods]


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
