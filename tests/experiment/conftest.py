import runpy
from pathlib import Path

import pytest
from absl import flags
from absl.testing import flagsaver

from jhash.cli import data_flags, experiment_flags, host_flags  # noqa: F401  (they define flags)

METHOD_SOURCE = """
import os

import jax.numpy as jnp

import jhash
from jhash.features import Features


class Axes(jhash.Method):
    scale: float = 1.0
    should_fail: bool = False

    def init(self, key, data):
        if self.should_fail and "AXES_FIXED" not in os.environ:
            raise RuntimeError("injected failure")
        view, rows = data.only_view()
        weights = self.scale * jnp.eye(rows.shape[1], self.bits)
        hasher = Features(rows).centred().hasher(weights)
        return jhash.Model({view: hasher}, diagnostics={"mean": rows.mean(0)}), None
"""


@pytest.fixture(scope="session")
def method_file(tmp_path_factory):
    """The path of a user's method that thresholds the first features at their mean."""
    path = tmp_path_factory.mktemp("method") / "axes.py"
    path.write_text(METHOD_SOURCE)
    return str(path)


@pytest.fixture
def run_command():
    """Runs a launcher in this process, so that all tests share compiled programs."""

    def run(name, *arguments):
        existing_flags = set(flags.FLAGS)
        with flagsaver.flagsaver():
            main = runpy.run_path(str(Path(__file__).parents[2] / "launch" / f"{name}.py"))["main"]
            try:
                assert flags.FLAGS([name, *map(str, arguments)]) == [name]
                main()
            finally:
                for flag in set(flags.FLAGS) - existing_flags:
                    delattr(flags.FLAGS, flag)

    return run
