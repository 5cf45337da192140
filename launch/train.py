"""Trains one method and scores it.

    jhash train --method=zsh
    jhash train --method=rdmfh --data=wiki.mat --bits=32 --set gamma=10 --workdir=runs/wiki

With --workdir, it writes WORKDIR/model, the scores and curves in WORKDIR/results.json, and
TensorBoard scalars. If such a run is killed, the same command resumes it.
"""

from absl import flags

import jhash
from jhash import limits
from jhash.cli import data_flags, experiment_flags, host_flags, runner

FLAGS = flags.FLAGS
flags.DEFINE_string(
    "method",
    None,
    "A method's name, such as rdmfh, or file.py:Class. By default zsh; without labels, additive "
    "for one view and fused for more.",
)
flags.DEFINE_integer("bits", 64, "The code length.", 1, limits.MAX_BITS)
flags.DEFINE_string(
    "workdir", None, "The directory or URL for the model and results, which replace earlier ones."
)
flags.DEFINE_multi_string("set", [], "A setting of the method, as name=value. Repeatable.")
flags.DEFINE_integer("seed", 0, "Seeds the split and the training.", 0, 2**32 - 1)
experiment_flags.define_training_flags()
flags.DEFINE_float("checkpoint_seconds", 60, "With --workdir, the interval between checkpoints.", 0)


def main() -> None:
    host_flags.join_hosts()
    from jhash import experiment
    from jhash.experiment.method_loader import build_method, load_method_class
    from jhash.report import examples, scores, tensorboard
    from jhash.runtime import hosts
    from jhash.storage import paths, versioned_directory

    config = experiment_flags.build_config()
    settings = {"bits": str(FLAGS.bits)} | experiment_flags.get_settings()
    # A named method is validated before the data, which can take long to load.
    method = build_method(load_method_class(FLAGS.method), settings) if FLAGS.method else None
    workdir = paths.resolve_path(FLAGS.workdir) if FLAGS.workdir else None
    checkpoints = None
    if workdir:
        versioned_directory.check_replaceable(workdir / "model", "model")
        scores.check_results_file(workdir / "results.json", "train")
        checkpoints = jhash.Checkpoints(workdir / "checkpoint", FLAGS.checkpoint_seconds)
    data = data_flags.load_dataset_from_flags()
    method_name = FLAGS.method or experiment.choose_default_method(data, config)
    method = method or build_method(load_method_class(method_name), settings)
    split = config.make_split(data, FLAGS.seed, method.zero_shot)

    progress = runner.make_progress_bar("training")
    model = experiment.train_model(
        method, data, split, config, FLAGS.seed, checkpoints=checkpoints, progress=progress
    )
    # Everything is saved before any output, which can block or fail. The model is saved
    # before scoring, which can fail too.
    if workdir and hosts.is_writer():
        jhash.save(workdir / "model", model)
        (workdir / "results.json").unlink(missing_ok=True)  # It describes the previous model.
    results = {"method": method_name, **data_flags.get_flag_values()}
    results |= experiment.describe_run(method, model, split, config, FLAGS.seed)
    progress = runner.make_progress_bar("encoding")
    results["scores"] = experiment.score_model(model, data, split, config, progress)
    if workdir and checkpoints and hosts.is_writer():
        scores.write_results_file(workdir / "results.json", "train", results)
        tensorboard.write_curves(workdir / "tensorboard", results["curves"])
        checkpoints.remove()

    sizes = " and ".join(f"{' x '.join(map(str, shape))} {view}" for view, shape in model.shapes)
    print(
        f"{model.method}, {model.bits} bits from {sizes} features of "
        f"{data_flags.describe_source()}, seed {FLAGS.seed}"
    )
    print(scores.describe_protocol(split.protocol, results["split"], data.class_names))
    print(scores.format_scores(results["scores"], split.notes))
    if diagnostics := scores.format_diagnostics(results["diagnostics"]):
        print("\ntraining found:", diagnostics)
    if not data_flags.get_source_path():
        print(f"\n{examples.format_examples(model, data, split)}")
    if workdir and checkpoints and hosts.is_writer():
        resumed = f", resumed from step {checkpoints.resumed_step}" * (checkpoints.resumed_step > 0)
        print(f"\nwrote {workdir / 'model'} and {workdir / 'results.json'}{resumed}")


if __name__ == "__main__":
    runner.run_launcher(main)
