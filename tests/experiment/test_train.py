import json
import re
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from synthetic_data import make_clusters

import jhash
from jhash import experiment
from jhash.errors import InputError
from jhash.experiment import ExperimentConfig
from jhash.experiment.method_loader import load_method_class, load_networks
from jhash.experiment.plan import plan_runs
from jhash.experiment.sweep import Sweep

VIEWS, LABELS, _ = make_clusters()
NETWORK_SOURCE = """
from flax import linen as nn


class Narrow(nn.Module):
    @nn.compact
    def __call__(self, rows):
        return nn.tanh(nn.Dense(12)(rows))


class NeedsWidth(Narrow):
    width: int
"""


class FailingStream:
    def write(self, text):
        raise OSError("the output is closed")


@pytest.fixture
def data_flag(tmp_path):
    np.savez(tmp_path / "data.npz", image=VIEWS["image"], labels=LABELS)
    return f"--data={tmp_path / 'data.npz'}"


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def read_scalars(directory):
    """Parses the TFRecord framing: an 8-byte length, a checksum, the event and a checksum."""
    from tensorboardX.proto.event_pb2 import Event

    (path,) = directory.glob("*tfevents*")
    content, scalars = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            scalars.setdefault(value.tag, []).append(value.simple_value)
            assert event.step == len(scalars[value.tag])
    return scalars


@pytest.mark.parametrize("directory", ["my.python", "v1.py", "a.py:b"])
@pytest.mark.parametrize("suffix", ["", ":Axes"])
def test_method_path_may_contain_py(method_file, tmp_path, directory, suffix):
    (tmp_path / directory).mkdir()
    path = shutil.copy(method_file, tmp_path / directory / "axes.py")
    assert load_method_class(f"{path}{suffix}").__name__ == "Axes"
    with pytest.raises(InputError, match="defines Axes"):
        load_method_class(f"{path}:Other")


@pytest.mark.parametrize("is_transitive", [False, True])
def test_method_file_never_imports_a_same_named_module_of_another_directory(
    method_file, tmp_path, monkeypatch, is_transitive
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = f"losses_{is_transitive}"
    for version in "v1", "v2":
        directory = tmp_path / version
        directory.mkdir()
        (directory / f"{module}.py").write_text(f"VERSION = {version!r}\n")
        (directory / f"helper_{version}.py").write_text(f"import {module}\n")
        imported = f"helper_{version}" if is_transitive else module
        (directory / "axes.py").write_text(f"import {imported}\n{Path(method_file).read_text()}")
    assert load_method_class(str(tmp_path / "v1" / "axes.py")).__name__ == "Axes"
    with pytest.raises(InputError, match=f"imports {module}, which is .*v1.* and not .*v2"):
        load_method_class(str(tmp_path / "v2" / "axes.py"))


def test_load_networks_returns_one_module_for_each_view(tmp_path):
    path = tmp_path / "networks.py"
    path.write_text(NETWORK_SOURCE)
    network, default = load_networks(f"{path}:Narrow,auto")
    assert (type(network).__name__, default, load_networks(None)) == ("Narrow", None, ())
    for spec, message in [
        (path, "defines Narrow, NeedsWidth"),
        (f"{path}:NeedsWidth", "a default"),
        ("absent.py", "there is no file"),
        ("transformer", "file.py:Class"),
    ]:
        with pytest.raises(InputError, match=message):
            load_networks(str(spec))


def test_train_saves_array_diagnostics(run_command, method_file, data_flag, tmp_path):
    run_command("train", f"--method={method_file}", data_flag, "--bits=8", f"--workdir={tmp_path}")
    data = jhash.load_dataset(tmp_path / "data.npz")
    expected = VIEWS["image"][data.train].mean(0)
    np.testing.assert_allclose(read_results(tmp_path)["diagnostics"]["mean"], expected, atol=1e-5)


def test_launchers_save_under_home_before_printing(
    run_command, method_file, data_flag, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    commands = {
        "train": [f"--method={method_file}", "--bits=8"],
        "evaluate": ["--model=~/train"],
        "sweep": [f"--methods={method_file}", "--bits=8", "--seeds=1"],
    }
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", FailingStream())
        for name, arguments in commands.items():
            with pytest.raises(OSError, match="the output is closed"):
                run_command(name, *arguments, data_flag, f"--workdir=~/{name}")
    assert (
        read_results(tmp_path / "train")["scores"] == read_results(tmp_path / "evaluate")["scores"]
    )
    assert (tmp_path / "sweep" / "table.csv").exists()


def test_model_is_saved_when_scoring_fails(run_command, method_file, data_flag, tmp_path):
    arguments = f"--method={method_file}", data_flag, "--bits=8", f"--workdir={tmp_path}"
    run_command("train", *arguments)
    with pytest.raises(InputError, match="no query has a relevant item"):
        run_command("train", *arguments, "--min_shared=2", "--seed=1")
    assert json.loads(jhash.load(tmp_path / "model").origin)["seed"] == 1
    assert not (tmp_path / "results.json").exists()


def test_objective_is_written_as_tensorboard_scalars(run_command, data_flag, tmp_path):
    arguments = "--method=itq", "--bits=8", "--set=iterations=3", f"--workdir={tmp_path}"
    run_command("train", data_flag, *arguments)
    expected = {"objective": np.asarray(jhash.load(tmp_path / "model").objective).tolist()}
    assert read_scalars(tmp_path / "tensorboard") == read_results(tmp_path)["curves"] == expected


@pytest.mark.thorough
def test_user_network_trains_with_validation_and_evaluates(run_command, data_flag, tmp_path):
    (tmp_path / "networks.py").write_text(NETWORK_SOURCE)
    network = f"--network={tmp_path / 'networks.py'}:Narrow"
    arguments = "--method=csq", "--bits=8", "--set=epochs=3", "--validation_rows=20"
    run_command("train", data_flag, network, *arguments, f"--workdir={tmp_path}")
    results = read_results(tmp_path)
    assert results["settings"]["networks"] == [{"Narrow": {}}]
    scalars = read_scalars(tmp_path / "tensorboard")
    assert scalars == results["curves"] and len(scalars["validation_map"]) == 3
    evaluate = "evaluate", data_flag, f"--model={tmp_path}", f"--workdir={tmp_path / 'evaluation'}"
    with pytest.raises(InputError, match="--network"):
        run_command(*evaluate)
    run_command(*evaluate, network)
    assert read_results(tmp_path / "evaluation")["scores"] == results["scores"]
    with pytest.raises(InputError, match="setting 'network'"):
        run_command("train", data_flag, "--method=itq", network)


def test_sweep_key_depends_on_the_network_and_its_source(tmp_path):
    data = jhash.Dataset({"image": VIEWS["image"]}, LABELS)
    sources = {"a": NETWORK_SOURCE, "copy": NETWORK_SOURCE, "b": NETWORK_SOURCE.replace("12", "9")}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    specs = ",".join(["mlp", *(f"{tmp_path / name}.py:Narrow" for name in sources)])
    runs = plan_runs(data, ExperimentConfig(), methods=["csq", "lsh"], vary={"network": specs})
    mlp, first, copy, edited, lsh = map(Sweep(runs, data)._compute_key, runs)
    assert first == copy and len({mlp, first, edited, lsh}) == 4


@pytest.mark.parametrize(
    ("name", "row_count", "class_count", "expected"),
    [
        ("cifar10_i", 60_000, 10, (1000, 5000, 59_000, None)),
        ("cifar10_disjoint", 60_000, 10, (1000, 5000, 54_000, None)),
        ("cifar10_ii", 60_000, 10, (10_000, 50_000, 50_000, None)),
        ("cifar10_ii_unsupervised", 60_000, 10, (10_000, 50_000, 50_000, 1000)),
        ("imagenet100", 25_000, 100, (5000, 13_000, 20_000, 1000)),
        ("nuswide21", 25_000, 25, (2100, 10_500, 18_900, 5000)),
        ("coco", 20_000, 80, (5000, 10_000, 15_000, 5000)),
        ("mirflickr25k_dcmh", 20_015, 24, (2000, 10_000, 18_015, None)),
        ("mirflickr25k_ucch", 20_015, 24, (2000, 18_015, 18_015, None)),
        ("mirflickr25k_ucmhr", 20_015, 24, (2000, 5000, 18_015, 50)),
    ],
)
def test_protocol_flagfile_gives_the_published_sizes(
    run_command, tmp_path, monkeypatch, name, row_count, class_count, expected
):
    def check_split(method, data, split, config, *_, **__):
        assert (len(split.query), len(split.train), len(split.database), config.top_k) == expected
        raise SystemExit

    rows = np.random.default_rng(0).normal(size=(row_count, 2))
    np.savez(tmp_path / "data.npz", image=rows, labels=np.arange(row_count) % class_count)
    flagfile = Path(__file__).parents[2] / "experiments" / "protocols" / f"{name}.cfg"
    monkeypatch.setattr(experiment, "train_model", check_split)
    with pytest.raises(SystemExit):
        run_command("train", f"--flagfile={flagfile}", f"--data={tmp_path / 'data.npz'}")
    (methods,) = re.findall("^--methods=(.*)", flagfile.read_text(), re.MULTILINE)
    assert set(methods.lower().split(",")) <= set(jhash.METHODS)


def test_sweep_trains_a_network_on_token_ids(tmp_path):
    source = NETWORK_SOURCE.split("class NeedsWidth")[0].replace("nn.Dense(12)", "nn.Embed(40, 4)")
    (tmp_path / "tokens.py").write_text(source)
    class_ids = np.arange(80) % 2
    tokens = 20 * class_ids[:, None] + np.random.default_rng(0).integers(0, 20, (80, 6))
    data = jhash.Dataset({"text": tokens}, class_ids)
    settings = {"network": str(tmp_path / "tokens.py"), "learning_rate": "0.05"}
    runs = plan_runs(data, ExperimentConfig(), methods=["csq"], bits=[8], settings=settings)
    ((_, record),) = Sweep(runs, data).run_pending()
    assert "error" not in record, record["traceback"]
    assert record["scores"][0]["map"] > 0.9
