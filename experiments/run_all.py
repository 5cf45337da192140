"""Runs each of the papers' experiments whose data is in $JHASH_DATA, the main ones first.

    JHASH_DATA=~/data JOBS=8 python experiments/run_all.py runs/papers

JOBS processes work at once. The same command resumes. Further flags, such as --seeds=10 or
--notrain, go to every sweep.
"""

import argparse
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

EXPERIMENTS_DIRECTORY = Path(__file__).resolve().parent


class Experiment(NamedTuple):
    """A flagfile, its maximum number of processes, and its data (None is the bundled set)."""

    flagfile: str
    max_shard_count: int
    data: str | None
    suffix: str = ""
    score_on: str | None = None

    @property
    def name(self) -> str:
        return self.flagfile + self.suffix


CIFAR, IMAGENET, WIKI = "cifar10.npz", "imagenet100.npz", "wiki/wiki.mat"
EXPERIMENTS = (
    Experiment("ucmhr/wiki", 3, WIKI),
    Experiment("rdmfh/wiki", 3, WIKI),
    Experiment("zsh/cifar10", 5, CIFAR),
    Experiment("zsh/imagenet100", 5, IMAGENET),
    Experiment("ucmhr/gcn", 2, WIKI),
    Experiment("rdmfh/ablations", 3, WIKI),
    Experiment("rdmfh/ablations_random_start", 3, WIKI),
    Experiment("zsh/unseen_class", 4, CIFAR),
    # These two reuse the programs of zsh/imagenet100 from the compilation cache.
    Experiment("zsh/related_classes", 5, IMAGENET),
    Experiment("zsh/mirflickr", 5, IMAGENET, score_on="mirflickr/mirflickr730-resnet.npz"),
    Experiment("ucmhr/sensitivity", 3, WIKI),
    Experiment("rdmfh/sensitivity", 1, WIKI),
    Experiment("zsh/training_size", 4, CIFAR),
    Experiment("zsh/seen_share", 3, CIFAR),
    Experiment("ucmhr/pr_curves", 2, "mirflickr/mirflickr730.npz"),
    Experiment("zsh/word_vectors", 1, CIFAR),
    Experiment("zsh/convergence", 1, CIFAR),
    Experiment("rdmfh/convergence", 1, WIKI),
    Experiment("zsh/word_vectors", 1, IMAGENET, "_imagenet100"),
    Experiment("ucmhr/gcn", 2, None, "_emoji"),
    Experiment("zsh/transductive", 4, CIFAR),
    Experiment("zsh/transductive", 4, IMAGENET, "_imagenet100"),
    Experiment("zsh/transductive", 1, None, "_emoji"),
)


def run_sweep(name: str, log: Path, flags: list[str]) -> bool:
    """Runs one sweep process with its output appended to `log`. Returns True if it succeeded."""
    log.parent.mkdir(parents=True, exist_ok=True)
    # By default the first process would allocate most of a GPU's memory.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    command = [sys.executable, EXPERIMENTS_DIRECTORY.parent / "launch" / "sweep.py", *flags]
    with log.open("a") as output:
        process = subprocess.run(command, stdout=output, stderr=output, env=environment)  # type: ignore[arg-type]
    print(f"{name}: " + (f"failed; see {log}" if process.returncode else "done"), flush=True)
    return not process.returncode


def main() -> None:
    # SIGINT also terminates the running sweeps, and the queued ones must not start after it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("output", type=Path, help="the output directory")
    parser.add_argument("--only", default="", help="run the names with this prefix, such as zsh/")
    arguments, sweep_flags = parser.parse_known_args()
    data_directory, job_count = os.environ.get("JHASH_DATA", ""), os.environ.get("JOBS", "1")
    if not (data_directory and Path(data_directory).is_dir()):
        parser.error("set JHASH_DATA to the directory of data sets; see docs/sweeps.md")
    if not (job_count.isdecimal() and int(job_count)):
        parser.error(f"JOBS is {job_count!r}; give a whole number of 1 or more")

    tasks = []
    for experiment in EXPERIMENTS:
        if not experiment.name.startswith(arguments.only):
            continue
        files = {"data": experiment.data, "score_on": experiment.score_on}
        paths = {flag: Path(data_directory, file) for flag, file in files.items() if file}
        if missing := [path for path in paths.values() if not path.exists()]:
            print(f"{experiment.name}: skipped, since there is no {missing[0]}")
            continue
        workdir = arguments.output / experiment.name
        shard_count = (
            1 if "--notrain" in sweep_flags else min(experiment.max_shard_count, int(job_count))
        )
        flags = [
            f"--flagfile={EXPERIMENTS_DIRECTORY / experiment.flagfile}.cfg",
            f"--workdir={workdir}",
        ]
        flags += [f"--{flag}={path}" for flag, path in paths.items()] + [f"--shards={shard_count}"]
        for shard in range(shard_count):
            name = f"{experiment.name}, part {shard + 1} of {shard_count}"
            tasks.append(
                (name, workdir / f"{shard}.log", [*flags, f"--shard={shard}", *sweep_flags])
            )
    if not tasks:
        parser.error("there is no experiment to run; check --only and JHASH_DATA")
    with ThreadPoolExecutor(int(job_count)) as pool:
        succeeded = list(pool.map(lambda task: run_sweep(*task), tasks))
    if not all(succeeded):
        sys.exit(f"error: {succeeded.count(False)} of {len(tasks)} parts failed")


if __name__ == "__main__":
    main()
