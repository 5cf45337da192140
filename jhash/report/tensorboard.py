"""Writes training curves as TensorBoard scalars."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from jhash.experiment.sweep import Result
from jhash.report.results import format_run_name, make_unique_slugs
from jhash.storage import atomic_write
from jhash.storage.paths import AnyPath

# TensorBoard reads any file with "tfevents" in its name. A fixed name lets a rerun replace it.
EVENTS_FILE = "events.out.tfevents.jhash"


def write_curves(directory: AnyPath, curves: Mapping[str, Sequence[float]]) -> None:
    """Replaces the events file in `directory` with `curves`, whose steps count from 1."""
    if not curves:
        (directory / EVENTS_FILE).unlink(missing_ok=True)
        return
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event

    now = time.time()
    with tempfile.TemporaryDirectory(prefix="jhash-") as temporary_directory:
        path = Path(temporary_directory, EVENTS_FILE)
        writer = RecordWriter(str(path))
        writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        for tag, values in curves.items():
            for step, value in enumerate(values, 1):
                summary = {"value": [{"tag": tag, "simple_value": value}]}
                writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
        writer.close()
        with atomic_write.open_atomic_file(directory / EVENTS_FILE) as file:
            file.write(path.read_bytes())


def write_sweep_curves(directory: AnyPath, results: Sequence[Result]) -> None:
    """Writes the curves of each run in a subdirectory that is named after the run."""
    names = make_unique_slugs([format_run_name(result.run) for result in results])
    for name, result in zip(names, results, strict=True):
        write_curves(directory / name, result.record.get("curves", {}))
