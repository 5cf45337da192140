"""Scores a saved model on a data set, or codes from any framework.

    jhash evaluate --model=runs/zsh --data=mirflickr.npz --min_shared=2
    jhash evaluate --query_codes=q.npy --codes=db.mat --query_labels=q.txt --labels=db.txt

A model is scored on its own queries wherever the data has them, and never on its training rows.
With no labels, the scores are the recall of each query's true partner and 10 nearest neighbours.
"""

from typing import TYPE_CHECKING, Any

from absl import flags

import jhash
from jhash.cli import data_flags, experiment_flags, host_flags, runner
from jhash.errors import InputError

if TYPE_CHECKING:
    from jhash.experiment import ExperimentConfig

FLAGS = flags.FLAGS
flags.DEFINE_string("model", None, "A saved model, or the --workdir that holds one.")
flags.DEFINE_string("workdir", None, "Write results.json in this directory or URL.")
flags.DEFINE_bool(
    "detailed", False, "Add NDCG, and in results.json the PR curve and precision at k."
)
flags.DEFINE_string(
    "network", None, "The flax module, as file.py:Class, of a model that has your own network."
)
flags.DEFINE_integer("seed", None, "Seeds the split. By default 0, or the model's own.", 0)
flags.DEFINE_string(
    "codes", None, "In place of --model: the database's codes, as a file or file:key."
)
flags.DEFINE_string("query_codes", None, "The queries' codes.")
flags.DEFINE_string("query_labels", None, "The queries' labels. The database's are --labels.")
flags.DEFINE_bool(
    "packed", None, "Whether a value in those files is a byte or a bit. Needed only for uint8."
)
flags.DEFINE_bool("paired", False, "With no labels: query i's true partner is database item i.")
flags.DEFINE_string("vectors", None, "With no labels: the float features behind --codes.")
flags.DEFINE_string("query_vectors", None, "The float features behind --query_codes.")
_CODE_FILE_FLAGS = ("packed", "query_labels", "paired", "vectors", "query_vectors")
_MODEL_FLAGS = (
    *("data", "image", "text", "class_names", "class_vectors", "concepts", "related_hops"),
    *("protocol", "unseen", "queries", "train_rows", "seen_share", "view", "network"),
    *("queries_per_class", "train_rows_per_class", "exclude_train", "extra_view"),
)


def main() -> None:
    if bool(FLAGS.model) == bool(FLAGS.codes) or bool(FLAGS.codes) != bool(FLAGS.query_codes):
        raise InputError("give either --model, or both --query_codes and --codes")
    for name in _CODE_FILE_FLAGS if FLAGS.model else _MODEL_FLAGS:
        if FLAGS[name].present:
            raise InputError(
                f"--{name} does not go with --{'model' if FLAGS.model else 'codes'}; omit it"
                + ", and name each array as file:key" * (name == "data")
            )
    host_flags.join_hosts()
    from jhash import experiment
    from jhash.report import scores
    from jhash.runtime import hosts
    from jhash.storage import paths

    path = paths.resolve_path(FLAGS.workdir) / "results.json" if FLAGS.workdir else None
    if path:
        scores.check_results_file(path, "evaluate")
    config = experiment_flags.build_config()
    title, results = _score_saved_model(config) if FLAGS.model else _score_code_files(config)
    if path and hosts.is_writer():  # The file is saved before any output, which can block or fail.
        arguments = {k: v for k, v in FLAGS.flag_values_dict().items() if FLAGS[k].present}
        environment = experiment.describe_environment()
        scores.write_results_file(path, "evaluate", arguments | results | environment)
    notes = results["split"].get("notes", ())
    print(title, scores.format_scores(results["scores"], notes, digits=8), sep="\n")


def _score_saved_model(config: "ExperimentConfig") -> tuple[str, dict[str, Any]]:
    from jhash import experiment
    from jhash.experiment.method_loader import load_networks
    from jhash.report import scores

    model = jhash.load(FLAGS.model, networks=load_networks(FLAGS.network))
    data = data_flags.load_dataset_for_model(model)
    model, split = experiment.select_evaluation_split(model, data, config, FLAGS.seed)
    model = experiment.select_scored_views(model, data, config)
    progress = runner.make_progress_bar("encoding")
    records = experiment.score_model(model, data, split, config, progress, detailed=FLAGS.detailed)
    description = experiment.describe_split(split)
    title = f"{model.method}, {model.bits} bits, on {data_flags.describe_source()}\n"
    title += scores.describe_protocol(split.protocol, description, data.class_names)
    return title, {"protocol": split.protocol, "split": description, "scores": records}


def _score_code_files(config: "ExperimentConfig") -> tuple[str, dict[str, Any]]:
    from jhash import experiment
    from jhash.data import label_matrix, read_scoring_files
    from jhash.experiment.recall_scoring import NEIGHBOUR_COUNT
    from jhash.report import scores

    for name in "labels", "vectors":
        if bool(FLAGS[name].value) != bool(FLAGS[f"query_{name}"].value):
            raise InputError(f"give both --{name} and --query_{name}, or neither")
    if not (FLAGS.labels or FLAGS.vectors or FLAGS.paired):
        raise InputError("there is no ground truth; give --labels, --vectors or --paired")
    (query_codes, codes), ground_truth, bit_count = read_scoring_files(
        (FLAGS.query_codes, FLAGS.codes),
        (FLAGS.query_labels or FLAGS.query_vectors, FLAGS.labels or FLAGS.vectors),
        FLAGS.packed,
        are_labels=bool(FLAGS.labels),
        **data_flags.get_convention_options(),
    )
    notes = []
    if FLAGS.labels:
        query_labels, labels = label_matrix(*ground_truth)
        has_label = query_labels.any(axis=1)
        if not has_label.any():
            raise InputError(f"no query has a label in --query_labels={FLAGS.query_labels}")
        if not has_label.all():
            notes.append(f"omitted {(~has_label).sum():,} of the queries, which have no label")
        query_codes = query_codes[has_label]
        ranking = query_codes, codes, query_labels[has_label], labels
        score = experiment.score_codes(ranking, config, FLAGS.detailed)
    else:
        partners = (query_codes, codes, range(len(query_codes))) if FLAGS.paired else None
        neighbours = None
        if ground_truth:
            query_vectors, vectors = ground_truth
            nearest = jhash.float_neighbours(query_vectors, vectors, NEIGHBOUR_COUNT)
            neighbours = query_codes, codes, nearest
        score = experiment.score_recall(config, partners, neighbours)
    split = {"query": len(query_codes), "database": len(codes), "notes": notes}
    sizes = scores.describe_sizes(len(query_codes), len(codes))
    return f"{bit_count} bits, split as in the files: {sizes}", {"split": split, "scores": [score]}


if __name__ == "__main__":
    runner.run_launcher(main)
