"""Encodes images, texts or vectors into an index, which also holds its model.

    jhash index --input=photos/ --index=photos.index
    jhash index --data=docs.parquet --id_column=id --detail_columns=language --index=docs.index
    jhash index --model=runs/photos --data=photos.npz --index=photos.index
    jhash index --index=photos.index --add --input=more_photos/
    jhash index --index=photos.index --remove=im12.jpg

With no --model, one is fitted to the items. Every item is indexed, whatever the data's split.
Features are read in batches, so they may be larger than memory.
"""

import contextlib

from absl import flags

import jhash
from jhash.cli import data_flags, host_flags, runner
from jhash.errors import InputError

FLAGS = flags.FLAGS
flags.DEFINE_string("index", None, "The index's directory or bucket URL.", required=True)
flags.DEFINE_string(
    "input", None, "In place of --data: images or texts, as jhash embed takes them."
)
flags.DEFINE_string(
    "model", None, "A saved model, or the --workdir that holds one. By default, one is fitted."
)
flags.DEFINE_bool("add", False, "Add the items to the existing index.")
flags.DEFINE_bool("upsert", False, "Add the items, replacing those with the same ids.")
flags.DEFINE_multi_string("remove", [], "Remove the item with this id. Repeatable.")
flags.DEFINE_bool("overwrite", False, "Replace the existing index.")
flags.DEFINE_bool("store_vectors", False, "Also store the features as float16, for rescoring.")
flags.DEFINE_integer(
    "bits", None, "With no --model: the code length. By default, from the features' width.", 1
)
flags.DEFINE_string(
    "encoder", None, "The encoder of --input. By default the model's, or else SigLIP or MiniLM."
)
flags.DEFINE_string("view", None, "The view to index. By default, the image.")
flags.DEFINE_multi_string(
    "network", [], "file.py:Class of the model's own flax network. Repeat it for each view."
)

# A bucket has no lock, so a change that loses to a concurrent one is applied again.
_MAX_ATTEMPTS = 8


def main() -> None:
    check_flags()
    host_flags.join_hosts()
    from jhash.runtime import hosts
    from jhash.storage import atomic_write, locking, versioned_directory

    atomic_write.check_writable(FLAGS.index)
    versioned_directory.check_replaceable(FLAGS.index, "index")
    with locking.lock_directory(FLAGS.index) if hosts.is_writer() else contextlib.nullcontext():
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            exists = versioned_directory.get_revision(FLAGS.index, "index") is not None
            try:
                print(update_index(exists))
                return
            except versioned_directory.ConcurrentWriteError:
                if attempt == _MAX_ATTEMPTS or hosts.get_process_count() > 1:
                    raise


def check_flags() -> None:
    has_items, is_adding = FLAGS.input or data_flags.get_source_path(), FLAGS.add or FLAGS.upsert
    if FLAGS.input and data_flags.get_source_path():
        raise InputError("--input and --data both name the items; give one of them")
    if (is_adding or FLAGS.remove) and bool(has_items) != is_adding:
        raise InputError("to add items, give --add or --upsert together with --data or --input")
    if (is_adding or FLAGS.remove) and FLAGS.overwrite:
        raise InputError("--overwrite replaces the index; omit --add, --upsert and --remove")
    if not (has_items or FLAGS.model or FLAGS.remove):
        raise InputError(
            "a new index needs --input or --data; to change one, give --add or --remove"
        )
    if FLAGS.encoder and not FLAGS.input:
        raise InputError(f"--encoder={FLAGS.encoder} embeds --input; omit it, or give --input")


def update_index(exists: bool) -> str:
    """Loads or creates the index, applies the flags, saves it, and returns a summary."""
    from jhash.experiment.method_loader import load_networks
    from jhash.indexing.text_arguments import parse_ids

    networks, index = load_networks(",".join(FLAGS.network) or None), None
    if FLAGS.add or FLAGS.remove or (FLAGS.upsert and exists):
        index = jhash.Index.load(FLAGS.index, networks=networks)
        index.remove(parse_ids(index, FLAGS.remove))
    elif exists and not FLAGS.overwrite:
        raise InputError(
            f"{FLAGS.index} exists; give --add to extend it, or --overwrite to replace it"
        )
    retriever = jhash.Retriever(
        jhash.load(FLAGS.model, networks=networks) if FLAGS.model else None,
        index,
        dict.fromkeys(("image", "text"), FLAGS.encoder) if FLAGS.encoder else None,
        store_vectors=FLAGS.store_vectors,
    )
    source = ""
    if index is None or FLAGS.add or FLAGS.upsert:
        progress = runner.make_progress_bar("indexing")
        item_count = retriever.add_items(
            read_items(retriever),
            FLAGS.view,
            upsert=FLAGS.upsert,
            bits=FLAGS.bits,
            progress=progress,
        )
        source = f", with {item_count:,} from {FLAGS.input or data_flags.describe_source()}"
    retriever.save_index(FLAGS.index, overwrite=FLAGS.overwrite)
    assert retriever.index is not None
    item_count, byte_count = retriever.index.codes.shape
    return f"wrote {FLAGS.index}: {item_count:,} items, {byte_count} bytes of code each{source}"


def read_items(retriever: "jhash.Retriever") -> "jhash.Dataset":
    """Returns the items that the flags name, with every detail of the index that they have."""
    from jhash.indexing import ingestion

    indexed_details = () if retriever.index is None else retriever.index.detail_names
    if FLAGS.input:
        options = data_flags.get_column_options()
        return ingestion.read_raw_items(FLAGS.input, **options, indexed_details=indexed_details)
    source = data_flags.get_source_path()
    if source and (FLAGS.data or "," not in source):  # A comma separates the parts of a split.
        FLAGS["detail_columns"].value = ingestion.extend_detail_columns(
            source, FLAGS.detail_columns or (), indexed_details
        )
    if retriever.model is None:
        return data_flags.load_dataset_from_flags()
    return data_flags.load_dataset_for_model(retriever.model)


if __name__ == "__main__":
    runner.run_launcher(main)
