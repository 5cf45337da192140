import os
import re
import subprocess
import sys

import pytest

import jhash

LAUNCHER = '''
"""Prints a file name many times, and then writes a file."""
import os, pathlib, sys
from absl import flags
from jhash.cli import host_flags, runner

flags.DEFINE_string("output", None, "The file to write.")
flags.DEFINE_integer("count", 1, "The number of lines.")

def main():
    for _ in range(flags.FLAGS.count):
        print(os.fsdecode(b"caf\\xe9"))
        print("warning", file=sys.stderr)
    if flags.FLAGS.output:
        pathlib.Path(flags.FLAGS.output).touch()

runner.run_launcher(main)
'''


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    return [sys.executable, tmp_path / "launcher.py"]


def test_version_flag_prints_the_version(command):
    assert subprocess.check_output([*command, "--version"]) == b"jhash %s\n" % (
        jhash.__version__.encode()
    )


def test_help_lists_the_launchers_flags_before_shared_groups(command):
    text = subprocess.check_output([*command, "--help"], text=True)
    names = re.findall(r"^  --(\w+)", text, re.MULTILINE)
    assert names[:4] == ["output", "count", "version", "distributed"]


def test_non_utf8_file_name_is_printed_with_a_replacement(command):
    assert subprocess.check_output(command, stderr=subprocess.DEVNULL) == b"caf?\n"


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_work_completes_after_the_reader_closes_the_pipe(command, tmp_path, unbuffered):
    process = subprocess.Popen(
        [*command, "--count=30000", f"--output={tmp_path / 'result'}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
    )
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(timeout=60) == 0
    assert (tmp_path / "result").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_output_device_is_an_error(command):
    with open("/dev/full", "w") as device:  # noqa: PTH123
        result = subprocess.run(command, stdout=device, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "error: [Errno 28] No space left on device"
