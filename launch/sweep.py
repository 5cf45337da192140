"""Compares methods, code lengths and settings, on the same features, split and metric.

    jhash sweep --methods=zsh,itq,lsh --bits=16,32 --seeds=3
    jhash sweep --methods=rdmfh --data=wiki.mat --vary gamma=1,10,100 --workdir=runs/gamma
    jhash sweep --flagfile=experiments/zsh/cifar10.cfg --data=cifar10.npz

With --workdir, it writes table.md, table.csv, table.tex, any plots, and a record of each run. The
same command resumes a killed sweep, and tries failed runs again.
"""

from pathlib import PurePath

from absl import flags

import jhash
from jhash.cli import data_flags, experiment_flags, runner
from jhash.errors import InputError

FLAGS = flags.FLAGS
flags.DEFINE_list(
    "methods", [], "Methods, each a name or file.py:Class; all selects those that support the data."
)
flags.DEFINE_list("bits", ["64"], "The code lengths.")
flags.DEFINE_integer("seeds", 3, "The number of seeds, from 0, for the split and training.", 1)
flags.DEFINE_string("workdir", None, "The directory or URL for the tables, plots and records.")
flags.DEFINE_list("plots", [], "Any of bits, pr, precision, convergence and sensitivity.")
flags.DEFINE_multi_string("variant", [], "One more row, as Name=method,setting=value. Repeatable.")
flags.DEFINE_multi_string(
    "set", [], "name=value for the methods that have it, or method.name=value. Repeatable."
)
flags.DEFINE_multi_string(
    "vary",
    [],
    "name=v1,v2 for a setting as in --set, or for a flag such as train_rows or top_k. "
    "unseen=each holds out each class in turn. Repeatable.",
)
flags.DEFINE_bool("grid", True, "Run every combination of --vary. --nogrid: one name at a time.")
flags.DEFINE_string("score_on", None, "Train on --data, and score on this second data set.")
flags.DEFINE_list(
    "metrics", [], "Any of map, ndcg and radius_precision. By default mAP; without labels, recall."
)
experiment_flags.define_training_flags()
flags.DEFINE_bool("train", True, "--notrain only reports the runs that --workdir already holds.")
flags.DEFINE_integer(
    "shards", 1, "The number of processes that share this sweep and its --workdir.", 1
)
flags.DEFINE_integer("shard", 0, "With --shards: this process's index, from 0.", 0)


def main() -> None:
    if FLAGS.shard >= FLAGS.shards:
        raise InputError(f"--shard is {FLAGS.shard}; give a number below --shards ({FLAGS.shards})")
    if not FLAGS.workdir and (FLAGS.shards > 1 or not FLAGS.train):
        raise InputError("--shards and --notrain work on saved records; give --workdir")
    from jhash.experiment.plan import plan_runs
    from jhash.experiment.sweep import Sweep
    from jhash.report import plots, table_formats, tables, tensorboard
    from jhash.report.results import choose_metrics, format_run_name
    from jhash.storage import paths

    workdir = paths.resolve_path(FLAGS.workdir) if FLAGS.workdir else None
    data = data_flags.load_dataset_from_flags()
    scored_data = jhash.load_dataset(FLAGS.score_on) if FLAGS.score_on else None
    runs = plan_runs(
        data,
        experiment_flags.build_config(),
        methods=FLAGS.methods,
        variants=FLAGS.variant,
        bits=FLAGS.bits,
        seed_count=FLAGS.seeds,
        settings=experiment_flags.get_settings(),
        vary=experiment_flags.parse_assignments(FLAGS.vary, "--vary"),
        grid=FLAGS.grid,
        is_cross_dataset=scored_data is not None,
    )
    sweep = Sweep(runs, data, scored_data, workdir / "runs" if workdir else None)
    has_labels = sweep.scored_data.labels is not None
    metrics = choose_metrics(FLAGS.metrics, has_labels)
    plots.check_plots(FLAGS.plots, runs, has_labels, workdir)
    if workdir:
        table_formats.check_output_directory(workdir)

    progress = runner.make_progress_bar("runs")
    executed = sweep.run_pending(FLAGS.shard, FLAGS.shards, progress) if FLAGS.train else []
    results = sweep.read_results()
    pending_count = sum(not record for _, record in results)
    if pending_count == len(runs) and not FLAGS.train:
        raise InputError(
            f"{workdir} holds no run of this sweep for this data and this version of jhash and "
            "the methods; omit --notrain"
        )
    output = f"{len(runs)} runs, {len(executed)} done now"
    output += f", {pending_count} still to do" * (pending_count > 0)
    if pending_count and FLAGS.train:
        output += "; the last shard to end writes the tables"
        results = executed
    else:
        report = tables.build_report(results, metrics, _describe_source(), data.class_names)
        output = f"{table_formats.format_text(report)}\n\n{output}"
        if workdir:  # Files are saved before any output, which can block or fail.
            written = table_formats.write_tables(report, workdir)
            written += plots.write_plots(FLAGS.plots, results, metrics, report.caption, workdir)
            tensorboard.write_sweep_curves(workdir / "tensorboard", results)
            output += f"\nwrote {', '.join(path.name for path in written)} in {workdir}"
    print(output)
    if failed := [result for result in results if "error" in result.record]:
        raise InputError(
            f"{len(failed)} of {len(runs)} runs failed, and the same command retries them. "
            f"The first was {format_run_name(failed[0].run)}: {failed[0].record['error']}"
        )


def _describe_source() -> str:
    source = PurePath(data_flags.describe_source()).name
    return f"{PurePath(FLAGS.score_on).name}, trained on {source}" if FLAGS.score_on else source


if __name__ == "__main__":
    runner.run_launcher(main)
