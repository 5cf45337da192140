"""Kills 100 saves of an index at random moments, and checks what opens after each.

Prints how often the old version opened, how often the new one, and how many kills left files.
Children are forked, which is safe because saving and loading start no JAX computation.
"""

import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import jhash

KILL_COUNT, ITEM_COUNT = 100, 20_000


def build_index(version):
    model = jhash.Model(
        {"image": (jhash.layers.Affine(np.full((4, 64), version, np.float32), np.zeros(64)),)},
        objective=np.zeros(0),
        bits=64,
        shapes=(("image", (4,)),),
    )
    codes = np.random.default_rng(version).integers(0, 256, (ITEM_COUNT, 8), np.uint8)
    return jhash.Index(codes, np.arange(ITEM_COUNT) + version, model=model)


def load_version(path):
    index = jhash.Index.load(path)
    version = int(index.ids[0])
    expected = build_index(version)
    assert np.array_equal(index.codes, expected.codes) and np.array_equal(index.ids, expected.ids)
    assert index.model.compute_fingerprint() == expected.model.compute_fingerprint()
    return version


def save_in_child(path, version, kill_delay):
    """Returns whether SIGKILL arrived before the save returned, and the elapsed seconds."""
    index = build_index(version)
    read_end, write_end = os.pipe()
    if (child := os.fork()) == 0:
        os.write(write_end, b"s")
        index.save(path)
        os.write(write_end, b"e")
        os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end, "rb", buffering=0) as events:
        events.read(1)
        start_time = time.perf_counter()
        if kill_delay is not None:
            time.sleep(kill_delay)
            os.kill(child, signal.SIGKILL)
        is_interrupted = not events.read(1)
        elapsed = time.perf_counter() - start_time
    status = os.waitpid(child, 0)[1]
    assert os.waitstatus_to_exitcode(status) in (0, -signal.SIGKILL)
    return is_interrupted, elapsed


def main(path):
    warnings.filterwarnings("ignore", ".*fork")
    rng = random.Random(0)
    build_index(0).save(path)
    duration = save_in_child(path, 1, None)[1]
    stored_version = version = 1
    old_count = new_count = leftover_count = 0
    while old_count + new_count < KILL_COUNT:
        version += 1
        is_interrupted, _ = save_in_child(path, version, rng.uniform(0, duration))
        # The range of delays follows the duration of a save, which varies with the machine's load.
        duration *= 1.03 if is_interrupted else 0.9
        previous_version, stored_version = stored_version, load_version(path)
        assert stored_version in (previous_version, version)
        if is_interrupted:
            old_count += stored_version == previous_version
            new_count += stored_version == version
            leftover_count += len(list(path.iterdir())) > 2
    build_index(0).save(path)
    print(old_count, new_count, leftover_count)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
