"""The flags for the split, the metric and deep methods, shared by the launchers."""

from typing import TYPE_CHECKING

from absl import flags

from jhash.errors import InputError

if TYPE_CHECKING:
    from jhash.experiment import ExperimentConfig

_FLAGS: list[flags.FlagHolder] = [
    flags.DEFINE_integer("top_k", None, "Score the top k. By default, the whole ranking.", 1),
    flags.DEFINE_integer("queries", None, "Draw this many queries, in place of the data's own."),
    flags.DEFINE_integer("queries_per_class", None, "Draw this many queries for each class."),
    flags.DEFINE_integer("train_rows", None, "Train on a sample of this many rows."),
    flags.DEFINE_integer("train_rows_per_class", None, "Train on this many rows of each class."),
    flags.DEFINE_bool("exclude_train", False, "Omit the training rows from the database."),
    flags.DEFINE_enum(
        "protocol",
        None,
        ["standard", "zero-shot", "transductive"],
        "By default zero-shot if --unseen is given, or if the method is zero-shot and the data "
        "names its unseen classes, and otherwise standard. Transductive is the zero-shot split "
        "with the database rows added to training without their labels.",
    ),
    flags.DEFINE_string("unseen", None, "Classes to hold out of training, such as truck,ship."),
    flags.DEFINE_string(
        "view",
        None,
        "The views to train on, such as text or image,text. By default all of them, or the image "
        "for a one-view method. With evaluate, the two or more views to score.",
    ),
    flags.DEFINE_enum(
        "ties",
        "expected",
        ["expected", "index"],
        "Average over all orders of tied items, or keep the database's order as papers do.",
    ),
    flags.DEFINE_enum(
        "denominator",
        "hits",
        ["hits", "capped", "relevant"],
        "Divide average precision by the hits in the top k, by min(relevant items, k), or by the "
        "relevant items.",
    ),
    flags.DEFINE_integer("min_shared", 1, "The labels that a relevant item must share.", 1),
    flags.DEFINE_integer("radius", 2, "The Hamming radius to report precision within.", 0),
    flags.DEFINE_float(
        "seen_share", 1.0, "The fraction of the seen classes to train on, if zero-shot."
    ),
    flags.DEFINE_integer(
        "related_hops", None, "Count only other classes within this many steps as relevant.", 1
    ),
]


def build_config() -> "ExperimentConfig":
    """Returns the configuration that the flags describe."""
    from jhash.experiment import ExperimentConfig

    return ExperimentConfig(**{holder.name: holder.value for holder in _FLAGS})


def define_training_flags() -> None:
    """Defines the flags of train and sweep that are settings of the deep methods."""
    flags.DEFINE_string(
        "network",
        None,
        "A deep method's network: mlp, cnn, resnet, or a flax module as file.py:Class. Separate "
        "the modules of several views by commas.",
        module_name="training",  # --help lists it with the launcher's own flags.
    )
    flags.DEFINE_integer(
        "validation_rows",
        None,
        "Hold out this many training rows of a deep method, for its validation curve, early "
        "stopping and best epoch.",
        0,
        module_name="training",
    )


def get_settings() -> dict[str, str]:
    """Returns the method settings of --network, --validation_rows and --set, by name."""
    values = {name: flags.FLAGS[name].value for name in ("network", "validation_rows")}
    settings = {name: str(value) for name, value in values.items() if value is not None}
    return settings | parse_assignments(flags.FLAGS.set, "--set")


def parse_assignments(assignments: list[str], flag: str) -> dict[str, str]:
    """Returns the values of a repeatable `name=value` flag, by name."""
    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(f"{flag} {assignment} has no value; write {flag} name=value")
    pairs = (assignment.split("=", 1) for assignment in assignments)
    return {name.strip(): value.strip() for name, value in pairs}
