import csv
import dataclasses
import functools
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.io
import synthetic_data

import jhash
from jhash import experiment
from jhash.data import Dataset, save_dataset
from jhash.errors import InputError
from jhash.experiment import ExperimentConfig, run_keys
from jhash.experiment.plan import plan_runs
from jhash.experiment.sweep import Sweep, compute_unseen_similarity

pytestmark = pytest.mark.xdist_group("sweep")
ROOT = Path(__file__).parents[2]
FLAGFILES = sorted((ROOT / "experiments").glob("*/*.cfg"))
FLAGFILES = [path for path in FLAGFILES if path.parent.name != "protocols"]


def make_dataset(rows=120, classes=4, seed=0, multi_label=False):
    views, labels, vectors = synthetic_data.make_clusters(
        rows, classes, seed=seed, multi_label=multi_label
    )
    names = ["truck", "ship", "cat", "dog", *(f"class {n}" for n in range(4, classes))]
    hops = np.abs(np.subtract.outer(range(classes), range(classes)))
    return Dataset(views, labels, np.array(names), vectors, hops, unseen=np.array([0]))


@pytest.fixture(scope="module")
def data():
    return make_dataset()


@pytest.fixture
def run_sweep(run_command):
    return functools.partial(run_command, "sweep")


@pytest.fixture(scope="module")
def data_file(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "synthetic.npz"
    save_dataset(path, data)
    return path


def read_csv(directory):
    rows = csv.DictReader((directory / "table.csv").read_text().splitlines())
    return [row for row in rows if row["codes"] != "held_out"]


def test_settings_apply_only_to_methods_that_have_them(data):
    runs = plan_runs(
        data,
        ExperimentConfig(),
        methods=["zsh", "itq", "lsh"],
        variants=["short=zsh,iterations=1"],
        settings={"itq.iterations": "7", "iterations": "3"},
        vary={"zsh.alpha": "1,2"},
    )
    assert [(run.name, run.method.steps, getattr(run.method, "alpha", None)) for run in runs] == [
        ("zsh", 3, 1),
        ("zsh", 3, 2),
        ("itq", 7, None),
        ("lsh", 0, None),
        ("short", 1, 1),
        ("short", 1, 2),
    ]


@pytest.mark.parametrize(
    ("grid", "expected"),
    [(True, [(1, 3), (1, 4), (2, 3), (2, 4)]), (False, [(1, 9), (2, 9), (8, 3), (8, 4)])],
)
def test_settings_vary_together_or_one_at_a_time(data, grid, expected):
    arguments = {"settings": {"alpha": "8", "beta": "9"}, "vary": {"alpha": "1,2", "beta": "3,4"}}
    runs = plan_runs(data, ExperimentConfig(), methods=["zsh", "lsh"], grid=grid, **arguments)
    assert [(run.method.alpha, run.method.beta) for run in runs[:-1]] == expected
    assert runs[-1].name == "lsh"


@pytest.mark.parametrize(
    ("methods", "protocol"), [(["lsh"], "standard"), (["lsh", "zsh"], "zero-shot")]
)
def test_all_methods_share_one_protocol(data, methods, protocol):
    assert {
        run.config.protocol for run in plan_runs(data, ExperimentConfig(), methods=methods)
    } == {protocol}


def test_all_selects_methods_that_support_the_data(data, monkeypatch):
    methods = {name: jhash.METHODS[name] for name in ("zsh", "rdmfh", "lsh")}
    monkeypatch.setattr("jhash.experiment.plan.METHODS", methods)

    def plan_names(data, **settings):
        return [
            run.name
            for run in plan_runs(data, ExperimentConfig(), methods=["all"], settings=settings)
        ]

    one_view = Dataset({"image": data.views["image"]}, data.labels)
    assert plan_names(data) == ["zsh", "rdmfh", "lsh"]
    assert plan_names(one_view) == plan_names(Dataset(data.views)) == ["lsh"]
    assert plan_names(one_view, supervision="one_hot") == ["zsh", "lsh"]


def test_plan_checks_a_method_at_a_requested_code_length(data, monkeypatch):
    class ShortCodes(jhash.LSH):
        def init(self, key, data):
            if self.bits > 16:
                raise InputError(f"bits is {self.bits}; the limit is 16")
            return super().init(key, data)

    monkeypatch.setattr("jhash.experiment.plan.load_method_class", lambda spec: ShortCodes)
    runs = plan_runs(data, ExperimentConfig(), methods=["short"], bits=[8, 16])
    assert [run.method.bits for run in runs] == [8, 16]
    with pytest.raises(InputError, match="bits is 32"):
        plan_runs(data, ExperimentConfig(), methods=["short"], bits=[32])


def test_unseen_each_holds_out_every_class_once(data):
    runs = plan_runs(data, ExperimentConfig(), methods=["lsh"], vary={"unseen": "each"})
    assert [run.config.make_split(data, 0).unseen.tolist() for run in runs] == [[0], [1], [2], [3]]
    vectors = np.array([[2.0, 0], [0, 3], [3, 4], [-1, 0]])
    cosine = compute_unseen_similarity(
        dataclasses.replace(data, class_vectors=vectors), np.array([0])
    )
    assert cosine == pytest.approx((0 + 0.6 - 1) / 3)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--methods=lsh,nope", "unknown method 'nope'"),
        ("--methods=", "nothing to run"),
        ("--bits=8,x", "bits is 'x'"),
        ("--bits=8,0", "bits is 0"),
        ("--set=nope=1", "no method of this sweep takes the setting 'nope'"),
        ("--set=lsh.iterations=1", "takes the setting 'lsh.iterations'"),
        ("--set=top_k=5", "write --top_k=value"),
        ("--vary=bits=8,16", "a flag of its own"),
        ("--vary=iterations=1,-1", "iterations is -1"),
        ("--vary=iterations=1,", "empty value"),
        ("--vary=train_rows=50,5000", "5000 training rows"),
        ("--vary=train_rows=50,many", "train_rows is 'many'"),
        ("--vary=unseen=cat,cow", "unknown class 'cow'"),
        ("--vary=protocol=standard,zero-shot", "one protocol"),
        ("--vary=view=image,sound", "unknown view 'sound'"),
        ("--variant=lsh", "is invalid"),
        ("--variant=lsh=itq", "two rows are named 'lsh'"),
        ("--variant=x=itq,nope=1", "unknown ITQ setting 'nope'"),
        ("--min_shared=2", "no query has more than 1"),
        ("--metrics=auc", "unknown metric 'auc'"),
        ("--plots=pie", "unknown plot 'pie'"),
        ("--plots=sensitivity", "give --vary"),
        ("--shard=1", "below --shards"),
        ("--notrain", "holds no run"),
    ],
)
def test_invalid_flags_fail_before_any_training(run_sweep, data_file, tmp_path, flag, message):
    with pytest.raises(InputError, match=message):
        run_sweep(f"--data={data_file}", "--methods=lsh,itq", f"--workdir={tmp_path}", flag)
    assert not list(tmp_path.iterdir())


def test_sweep_scores_match_independent_computation(
    run_sweep, data, data_file, method_file, tmp_path, capsys
):
    arguments = (
        f"--data={data_file}",
        f"--methods={method_file}",
        "--bits=8",
        "--seeds=2",
        "--top_k=20",
    )
    run_sweep(*arguments, "--metrics=map,ndcg", f"--workdir={tmp_path}")
    expected = []
    for seed in range(2):
        split = ExperimentConfig().make_split(data, seed)
        rows = data.views["image"][:, :8]
        codes = np.packbits(rows > rows[split.train].mean(0), axis=1)
        ranking = [part[n] for part in (codes, data.labels) for n in (split.query, split.database)]
        expected.append([jhash.mean_average_precision(*ranking, 20), jhash.ndcg(*ranking, 20)])
    (row,) = read_csv(tmp_path)
    assert [float(row["map"]), float(row["ndcg"])] == pytest.approx(np.mean(expected, axis=0))
    assert "mAP@20 (divided by hits), expected ties\nstandard protocol" in capsys.readouterr().out


def test_seeds_and_penalties_share_one_compilation(data, method_file):
    compiled = []

    def record_event(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    def check_first_run_compiles(runs):
        yield runs[0]
        assert any(compiled)
        compiled.clear()
        yield from runs[1:]

    vary = {"scale": "1,2.5"}
    sweep = Sweep(
        plan_runs(
            data, ExperimentConfig(), methods=[method_file], bits=[7], seed_count=3, vary=vary
        ),
        data,
    )
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        results = sweep.run_pending(progress=check_first_run_compiles)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert sum("scores" in record for _, record in results) == 6
    assert not any(compiled)


def test_interrupted_sweep_reuses_only_matching_records(data, method_file, tmp_path):
    def make_sweep(data=data, config=ExperimentConfig(), method=method_file, **settings):  # noqa: B008
        runs = plan_runs(data, config, methods=[method], bits=[8], seed_count=3, settings=settings)
        return Sweep(runs, data, directory=tmp_path / "runs")

    def count_records(sweep):
        return sum(bool(record) for _, record in sweep.read_results())

    def stop_after_one(runs):
        yield runs[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_sweep().run_pending(progress=stop_after_one)
    assert [run.seed for run, _ in make_sweep().run_pending()] == [1, 2]
    assert count_records(make_sweep(make_dataset(), scale="1.0")) == 3

    image = data.views["image"].copy()
    image[77, 3] += 1
    (tmp_path / "axes.py").write_text(Path(method_file).read_text() + "# Edited.\n")
    for other in (
        make_sweep(dataclasses.replace(data, views=data.views | {"image": image})),
        make_sweep(dataclasses.replace(data, labels=data.labels[::-1])),
        make_sweep(config=ExperimentConfig(ties="index")),
        make_sweep(scale="2"),
        make_sweep(method=str(tmp_path / "axes.py")),
    ):
        assert count_records(other) == 0
    next((tmp_path / "runs").iterdir()).write_text('{"scores": [')
    assert len(make_sweep().run_pending()) == 1


def test_failed_run_is_reported_and_retried(
    run_sweep, data_file, method_file, tmp_path, monkeypatch, capsys
):
    arguments = (
        f"--data={data_file}",
        f"--variant=failing={method_file},should_fail=true",
        f"--methods={method_file}",
    )
    arguments += "--bits=8", "--seeds=1", f"--workdir={tmp_path}"
    with pytest.raises(
        InputError, match=r"1 of 2 runs failed.*failing, 8 bits, seed 0: Runtime.*injected"
    ):
        run_sweep(*arguments)
    assert [row["method"] for row in read_csv(tmp_path)] == [method_file]
    assert "failing, 8 bits, seed 0 failed" in (tmp_path / "table.md").read_text()
    monkeypatch.setenv("AXES_FIXED", "1")
    run_sweep(*arguments)
    assert "2 runs, 1 done now" in capsys.readouterr().out
    assert [row["method"] for row in read_csv(tmp_path)] == [method_file, "failing"]


@pytest.mark.parametrize("import_statement", ["from {} import SCALE", "def f():\n    import {}"])
def test_records_are_not_reused_after_an_imported_module_changes(
    data, method_file, tmp_path, import_statement
):
    name = f"helper_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(f"from {name}_constants import SCALE\n")
    (tmp_path / f"{name}_constants.py").write_text("SCALE = 1\n")
    source = f"{import_statement.format(name)}\n{Path(method_file).read_text()}"
    (tmp_path / "method.py").write_text(source)

    def count_executed_runs():
        run_keys._compute_class_digest.cache_clear()  # As in a new process.
        runs = plan_runs(data, ExperimentConfig(), methods=[str(tmp_path / "method.py")], bits=[8])
        return len(Sweep(runs, data, directory=tmp_path / "runs").run_pending())

    assert [count_executed_runs(), count_executed_runs()] == [1, 0]
    (tmp_path / f"{name}_constants.py").write_text("SCALE = 2\n")
    assert count_executed_runs() == 1


def test_records_are_not_reused_by_another_version_of_jhash(
    data, method_file, tmp_path, monkeypatch
):
    source = tmp_path / "jhash" / "ops" / "ridge.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(run_keys, "PACKAGE_DIRECTORY", tmp_path / "jhash")
    uncached = run_keys.compute_library_digest.__wrapped__
    monkeypatch.setattr(run_keys, "compute_library_digest", uncached)
    runs = plan_runs(data, ExperimentConfig(), methods=[method_file], bits=[8])
    for text, expected_run_count in ("version = 1", 1), ("version = 1", 0), ("version = 2", 1):
        source.write_text(text)
        assert len(Sweep(runs, data, directory=tmp_path).run_pending()) == expected_run_count


def test_transductive_sweep_names_its_protocol(run_sweep, data_file, method_file, tmp_path):
    arguments = f"--data={data_file}", f"--methods={method_file}", "--bits=8", "--seeds=1"
    for protocol in "zero-shot", "transductive":
        run_sweep(*arguments, f"--protocol={protocol}", f"--workdir={tmp_path}")
    latex = (tmp_path / "table.tex").read_text()
    assert "transductive protocol: 105 training rows (15 unlabelled)" in latex
    assert "zero-shot" not in latex and "\nAxes & " in latex


def test_score_on_rejects_queries_that_are_training_rows(data, method_file):
    runs = plan_runs(data, ExperimentConfig(), methods=[method_file], is_cross_dataset=True)
    with pytest.raises(InputError, match="was trained on"):
        Sweep(runs, data, data.select(np.arange(100)[::-1]))


def test_only_jhash_warnings_are_recorded(data, method_file, monkeypatch):
    def train_with_warning(*arguments):
        warnings.warn("from a library", UserWarning, stacklevel=1)
        return train_model(*arguments)

    train_model, shown = experiment.train_model, []
    monkeypatch.setattr(experiment, "train_model", train_with_warning)
    monkeypatch.setattr(warnings, "showwarning", lambda message, *_: shown.append(str(message)))
    warnings.simplefilter("always")
    runs = plan_runs(
        data, ExperimentConfig(), methods=[method_file], bits=[8], settings={"scale": "0"}
    )
    ((_, record),) = Sweep(runs, data).run_pending()
    assert any("no more than chance" in warning for warning in record["warnings"])
    assert shown == ["from a library"] and "from a library" not in record["warnings"]


def test_last_shard_writes_the_tables(run_sweep, data_file, method_file, tmp_path):
    arguments = (
        f"--data={data_file}",
        f"--methods={method_file}",
        "--bits=8",
        f"--workdir={tmp_path}",
    )
    run_sweep(*arguments, "--shards=2", "--shard=1")
    assert not (tmp_path / "table.md").exists()
    run_sweep(*arguments, "--notrain")
    assert "(2 of 3 seeds)" in (tmp_path / "table.md").read_text()
    run_sweep(*arguments, "--shards=2", "--shard=0")
    assert read_csv(tmp_path)[0]["seeds"] == "3"


@pytest.mark.parametrize("name", ["table.md", "table.csv", "table.tex", "bits.pdf"])
def test_sweep_never_replaces_user_files(run_sweep, data_file, tmp_path, name):
    (tmp_path / name).write_text("user text")
    with pytest.raises(InputError, match="is not a sweep's"):
        run_sweep(f"--data={data_file}", "--methods=lsh", "--plots=bits", f"--workdir={tmp_path}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user text"]


def test_score_on_evaluates_a_second_data_set(data, method_file):
    second, config = make_dataset(seed=1, multi_label=True), ExperimentConfig(min_shared=2)
    runs = plan_runs(data, config, methods=[method_file], bits=[8], is_cross_dataset=True)
    ((_, record),) = Sweep(runs, data, second).run_pending()
    split = ExperimentConfig(queries=60).make_split(second, 0)
    mean = data.views["image"][config.make_split(data, 0).train, :8].mean(0)
    codes = np.packbits(second.views["image"][:, :8] > mean, axis=1)
    ranking = [part[n] for part in (codes, second.labels) for n in (split.query, split.database)]
    (score,) = record["scores"]
    assert score["map"] == pytest.approx(jhash.mean_average_precision(*ranking, min_shared=2))
    assert (score["protocol"], record["split"]["train"]) == ("cross-data-set", 108)
    with pytest.raises(InputError, match="is the training data"):
        Sweep(runs, data, make_dataset())
    with pytest.raises(InputError, match="make both with one encoder"):
        Sweep(runs, data, Dataset({"image": second.views["text"]}, second.labels))


def test_data_without_labels_gets_recall(run_sweep, data, method_file, tmp_path):
    np.save(tmp_path / "rows.npy", data.views["image"])
    arguments = (
        f"--data={tmp_path / 'rows.npy'}",
        f"--methods={method_file}",
        "--bits=8",
        "--seeds=1",
    )
    run_sweep(*arguments, "--top_k=30", f"--workdir={tmp_path}")
    (row,) = read_csv(tmp_path)
    assert float(row["neighbour_recall"]) > 2 * float(row["chance"]) > 0


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    """Two sets with enough rows and classes for every flagfile's split."""
    paths = [tmp_path_factory.mktemp("large") / "synthetic.npz" for _ in range(2)]
    for seed, path in enumerate(paths):
        save_dataset(path, make_dataset(12_000, classes=11, seed=seed, multi_label=True))
    return paths


@pytest.mark.parametrize("flagfile", FLAGFILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_flagfile_is_a_valid_sweep(run_sweep, large_files, tmp_path, monkeypatch, flagfile):
    # Tracing every method would take longer than all the other tests here.
    monkeypatch.setattr(jax, "eval_shape", lambda *_: None)
    arguments = [f"--flagfile={flagfile}", f"--data={large_files[0]}", f"--workdir={tmp_path}"]
    arguments += [f"--score_on={large_files[1]}"] * ("--score_on=" in flagfile.read_text())
    with pytest.raises(InputError, match="holds no run of this sweep"):
        run_sweep(*arguments, "--notrain")


@pytest.mark.parametrize("name", ["mirflickr25k", "nuswide"])
@pytest.mark.parametrize("paper", ["rdmfh", "ucmhr"])
def test_flagfiles_run_on_the_layouts_of_the_large_sets(run_sweep, tmp_path, paper, name):
    views, labels, _ = synthetic_data.make_clusters(132, classes=10)
    (tmp_path / "data").mkdir()
    if name == "mirflickr25k":
        for key, array in zip(("XAll", "YAll", "LAll"), (*views.values(), labels), strict=True):
            scipy.io.savemat(tmp_path / "data" / f"{key.lower()}.mat", {key: array})
        source = tmp_path / "data"
    else:
        rare = np.eye(132, 11, dtype=bool)
        arrays = zip("ITL", (*views.values(), np.c_[labels, rare]), strict=True)
        parts = {"tr": slice(0, 100), "te": slice(100, None)}
        source = tmp_path / "data" / "nus.mat"
        scipy.io.savemat(source, {f"{k}_{p}": a[parts[p]] for k, a in arrays for p in parts})
    overrides = ["--methods=rdmfh"]
    if paper == "ucmhr":
        overrides = [
            "--methods=ucmhr_paper",
            "--train_rows=60",
            "--set=hidden=16",
            "--set=gcn=false",
        ]
    flagfile = ROOT / "experiments" / paper / f"{name}.cfg"
    overrides += ["--bits=8", "--seeds=1", "--queries=12", "--plots=", f"--workdir={tmp_path}"]
    run_sweep(f"--flagfile={flagfile}", f"--data={source}", *overrides)
    rows = read_csv(tmp_path)
    assert {(row["query"], row["target"]) for row in rows} == {("image", "text"), ("text", "image")}
    assert all("12 queries, 120 database items" in row["split"] for row in rows)
    assert all(float(row["map"]) > float(row["chance"]) for row in rows)


def test_run_all_skips_missing_data_and_reports_failures(data_file, tmp_path):
    listed = runpy.run_path(str(ROOT / "experiments" / "run_all.py"))["EXPERIMENTS"]
    unlisted = {f"{path.parent.name}/{path.stem}" for path in FLAGFILES}
    unlisted -= {entry.flagfile for entry in listed}
    assert {name.split("/")[1] for name in unlisted} == {"mirflickr25k", "nuswide"}

    (tmp_path / "cifar10.npz").symlink_to(data_file)
    arguments = [tmp_path / "out", "--only=zsh/word"]
    process = subprocess.run(
        [sys.executable, ROOT / "experiments" / "run_all.py", *arguments, "--notrain"],
        env=os.environ | {"JHASH_DATA": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "zsh/word_vectors_imagenet100: skipped" in process.stdout
    assert "zsh/word_vectors, part 1 of 1: failed" in process.stdout and process.returncode == 1
    assert "holds no run" in (tmp_path / "out/zsh/word_vectors/0.log").read_text()
