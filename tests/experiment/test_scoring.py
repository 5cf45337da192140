import itertools
import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
from synthetic_data import make_clusters

import jhash
from jhash import experiment
from jhash.data import Dataset, save_dataset
from jhash.errors import InputError, JhashWarning
from jhash.experiment import ExperimentConfig

VIEWS, LABELS, _ = make_clusters(200)


class Signs(jhash.Method):
    """Codes are the signs of the first features, so that a test can compute them itself."""

    max_views = 3

    def init(self, key, data):
        hashers = {
            view: jhash.Features(rows).hasher(jnp.eye(rows.shape[1], self.bits))
            for view, rows in data.views.items()
        }
        return jhash.Model(hashers), None


def compute_signs(rows):
    return np.packbits(rows[:, :8] > 0, axis=1)


def train_and_score(data, **arguments):
    config = ExperimentConfig(**arguments)
    split = config.make_split(data, 0)
    model = experiment.train_model(Signs(bits=8), data, split, config, 0)
    return split, experiment.score_model(model, data, split, config)


def test_held_out_record_scores_the_untrained_database_rows():
    data = Dataset({"image": VIEWS["image"]}, LABELS)
    split, (encoded, held_out) = train_and_score(data, train_rows=100)
    codes, rows = compute_signs(VIEWS["image"]), np.setdiff1d(split.database, split.train)
    expected = jhash.mean_average_precision(
        codes[split.query], codes[rows], LABELS[split.query], LABELS[rows]
    )
    assert (encoded["codes"], held_out["codes"]) == ("encoded", "held_out")
    assert (held_out["map"], held_out["database_count"]) == (pytest.approx(expected), 80)
    assert len(train_and_score(data, train_rows=100, exclude_train=True)[1]) == 1


def test_every_pair_of_views_is_scored_without_rows_that_lack_a_view():
    views = VIEWS | {"audio": VIEWS["text"][:, ::-1].copy()}
    views["audio"][::3] = np.nan
    split, scores = train_and_score(Dataset(views, LABELS))
    scores = {(s["query"], s["target"]): s for s in scores if s["codes"] == "encoded"}
    assert set(scores) == set(itertools.permutations(views, 2))
    for (query_view, target_view), score in scores.items():
        queries = split.query[~np.isnan(views[query_view][split.query, 0])]
        rows = split.database[~np.isnan(views[target_view][split.database, 0])]
        codes = compute_signs(views[query_view][queries]), compute_signs(views[target_view][rows])
        expected = jhash.mean_average_precision(*codes, LABELS[queries], LABELS[rows])
        assert score["map"] == pytest.approx(expected)
    assert scores["image", "audio"]["database_count"] < scores["audio", "image"]["database_count"]


def test_view_selects_the_views_that_a_method_takes():
    data = Dataset({"audio": VIEWS["text"], **VIEWS}, LABELS)

    def select_views(method, view=None):
        return experiment.select_views(method, data, ExperimentConfig(view=view))

    assert select_views(Signs()) == ["audio", "image", "text"]
    assert select_views(Signs(), "text") == select_views(jhash.LSH(), "text") == ["text"]
    assert select_views(jhash.LSH()) == ["image"]
    assert select_views(jhash.CVH(), "image,audio") == ["image", "audio"]
    assert select_views(jhash.CVH()) == ["image", "text"]
    with pytest.raises(InputError, match="--view=audio,image"):
        select_views(jhash.CVH(), "audio")


@pytest.mark.parametrize("ties", ["index", "expected"])
def test_partner_recall_counts_any_row_of_the_query_image(ties):
    rng = np.random.default_rng(0)
    images = np.arange(400) // 4
    image = rng.normal(size=(100, 8))[images]
    views = {"image": image, "text": image + 0.6 * rng.normal(size=image.shape)}
    split, scores = train_and_score(Dataset(views), top_k=5, ties=ties)
    rows = np.r_[split.database, split.query]
    for score in scores[:2]:
        signs = views[score["query"]][split.query, None] > 0, views[score["target"]][rows] > 0
        distances = (signs[0] != signs[1]).sum(2)
        is_partner = images[split.query, None] == images[rows]
        # Expected ties are the mean over random orders of the tied rows.
        noise = rng.random((300, *distances.shape)) * (ties == "expected")
        top = np.argsort(distances + noise, axis=2, kind="stable")[..., :5]
        expected = np.take_along_axis(is_partner[None], top, 2).any(2).mean()
        assert score["partner_recall"] == pytest.approx(expected, abs=0.01)
        assert score["partner_chance"] == pytest.approx(1 - math.comb(396, 5) / math.comb(400, 5))


def test_neighbour_recall_uses_the_ground_truth_of_the_file():
    codes = compute_signs(VIEWS["image"])
    distances = np.bitwise_count(codes[:20] ^ codes[20:].T)
    ranking = 20 + np.argsort(distances, axis=1, kind="stable")
    for neighbours, expected in (ranking[:, :10], 1), (ranking[:, -10:], 0):
        views = {"image": VIEWS["image"]}
        data = Dataset(views, query=np.arange(20), neighbours=neighbours, metric="euclidean")
        _, (score, _) = train_and_score(data, top_k=10, ties="index")
        assert (score["neighbour_recall"], score["metric"]) == (expected, "euclidean")


def test_equal_codes_warn_at_the_caller():
    codes = np.zeros((4, 1), np.uint8)
    with pytest.warns(JhashWarning, match="no more than chance") as caught:
        experiment.score_codes((codes, codes, [0, 1, 0, 1], [0, 1, 0, 1]), ExperimentConfig())
    assert caught[0].filename == __file__


def test_default_method_depends_on_labels_and_views():
    def choose_method(data, view=None):
        return experiment.choose_default_method(data, ExperimentConfig(view=view))

    assert (
        choose_method(Dataset(VIEWS, LABELS)) == "zsh" and choose_method(Dataset(VIEWS)) == "fused"
    )
    assert (
        choose_method(Dataset({"text": VIEWS["text"]}))
        == choose_method(Dataset(VIEWS), "text")
        == "additive"
    )


@pytest.mark.thorough
def test_train_on_unlabelled_vectors_reports_recall_of_search_vectors(run_command, tmp_path):
    rows = VIEWS["image"]
    save_dataset(tmp_path / "data.npz", Dataset({"image": rows}, query=np.arange(20)))
    run_command("train", f"--data={tmp_path / 'data.npz'}", "--bits=16", f"--workdir={tmp_path}")
    results = json.loads((tmp_path / "results.json").read_text())
    model = jhash.load(tmp_path / "model")
    _, found = jhash.Index(jhash.encode(model, rows[20:]), model=model).search_vectors(rows[:20])
    nearest = np.argsort(-(rows[:20] @ rows[20:].T) / np.linalg.norm(rows[20:], axis=1))[:, :10]
    expected = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(found, nearest, strict=True)])
    assert results["method"] == "additive"
    assert results["scores"][0]["vector_recall"] == pytest.approx(expected)


def test_evaluate_scores_code_files_without_labels(run_command, tmp_path):
    rows = VIEWS["image"][:, :8]
    path = tmp_path / "codes.npz"
    np.savez(path, codes=rows > 0, vectors=rows)
    arguments = [
        f"--{prefix}{key}={path}:{key}" for prefix in ("", "query_") for key in ("codes", "vectors")
    ]
    run_command("evaluate", *arguments, "--paired", "--top_k=1", f"--workdir={tmp_path}")
    (score,) = json.loads((tmp_path / "results.json").read_text())["scores"]
    # Each query ties with the rows that have its code, so the hits sum to the distinct codes.
    assert score["partner_recall"] == pytest.approx(len(np.unique(compute_signs(rows))) / 200)
    assert score["chance"] < score["neighbour_recall"] <= 0.1


def test_evaluate_omits_and_reports_unlabelled_queries_in_code_files(run_command, tmp_path, capsys):
    path = tmp_path / "codes.npz"
    codes = np.array([[1.0] * 8, [-1.0] * 8, [1.0] * 8])
    np.savez(path, codes=codes, query_labels=[0, 1, -1], labels=[0, 1, 0])
    names = {"codes": "codes", "query_codes": "codes", "labels": "labels"}
    arguments = [f"--{flag}={path}:{key}" for flag, key in names.items()]
    run_command("evaluate", *arguments, f"--query_labels={path}:query_labels")
    output = capsys.readouterr().out
    assert "1.00000000" in output and "omitted 1 of the queries" in output


def test_evaluate_scores_only_the_requested_views(run_command, tmp_path):
    views = VIEWS | {"audio": VIEWS["text"][:, ::-1].copy(), "depth": VIEWS["image"] + 1}
    data, config = Dataset(views, LABELS), ExperimentConfig(view="image,text,audio")
    save_dataset(tmp_path / "data.npz", data)
    model = experiment.train_model(Signs(bits=8), data, config.make_split(data, 0), config, 0)
    jhash.save(tmp_path / "model", model)
    arguments = [
        f"--{name}={tmp_path / file}" for name, file in (("model", "model"), ("data", "data.npz"))
    ]
    run_command("evaluate", *arguments, "--view=audio,text", f"--workdir={tmp_path}")
    scores = json.loads((tmp_path / "results.json").read_text())["scores"]
    assert {(s["query"], s["target"]) for s in scores} == {("audio", "text"), ("text", "audio")}
    with pytest.raises(InputError, match="no hash function for depth"):
        run_command("evaluate", *arguments, "--view=depth")
