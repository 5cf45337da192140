"""Embeds images and texts, and writes a data file that the other commands read.

    jhash embed --input=photos/ --output=photos.npz
    jhash embed --input=photos.csv --output=photos.npz --text_encoder=bag-of-words

The input is a directory of images or of class directories, a CSV file with any of the columns
image, text and labels (several as sky|sea), or lists of `path 0 1 0` lines: one .txt file, or a
directory with train.txt, database.txt and test.txt. An unreadable image is reported and skipped.
"""

from absl import flags

import jhash
from jhash.cli import runner
from jhash.encoders import DEFAULT_IMAGE_ENCODER, DEFAULT_TEXT_ENCODER
from jhash.errors import InputError
from jhash.storage import atomic_write
from jhash.storage.paths import AnyPath, resolve_path

FLAGS = flags.FLAGS
flags.DEFINE_string("input", None, "The directory, CSV file or list to embed.")
flags.DEFINE_string("output", None, "The .npz file to write: a path or a bucket URL.")
flags.DEFINE_string(
    "image_encoder",
    DEFAULT_IMAGE_ENCODER,
    "A DINOv2, SigLIP, ViT or ResNet model on the Hugging Face hub or in a directory, or "
    "pixels[:SIZE] for the cropped pixels. Empty omits the images.",
)
flags.DEFINE_string(
    "text_encoder",
    DEFAULT_TEXT_ENCODER,
    "A BERT, MPNet or SigLIP model on the hub or in a directory, which also embeds the class "
    "names, or bag-of-words[:WORDS] for tags. Empty omits the texts.",
)
flags.DEFINE_string(
    "root", None, "The directory that holds the images of a table or list, if not that file's own."
)
flags.DEFINE_string("id_column", None, "The table's column of ids, if it is not named id.")
flags.DEFINE_list("detail_columns", [], "Columns of the table to keep, for search filters.")
flags.DEFINE_bool("overwrite", False, "Replace the output file if it exists.")


def main() -> None:
    if not FLAGS.input or not FLAGS.output:
        raise InputError("give --input and --output, as in --input=photos/ --output=photos.npz")
    output = resolve_path(FLAGS.output)
    check_output(output)
    collection = jhash.read_collection(
        FLAGS.input, FLAGS.root, id_column=FLAGS.id_column, detail_columns=FLAGS.detail_columns
    )
    progress = runner.make_progress_bar("embedding")
    dataset = jhash.embed(collection, FLAGS.image_encoder, FLAGS.text_encoder, progress)
    jhash.save_dataset(output, dataset)
    summary = f"wrote {output}: {dataset}"
    if skipped_count := len(collection) - len(dataset):
        summary += f"; skipped {skipped_count} without a readable image"
    print(summary)


def check_output(output: AnyPath) -> None:
    """Raises `InputError`, before any embedding, if the result cannot be saved to `output`."""
    if output.suffix != ".npz" or output.is_dir():
        raise InputError(f"--output={output} is not a .npz file; give a name such as photos.npz")
    if output.exists() and not FLAGS.overwrite:
        raise InputError(f"{output} exists; choose another --output, or add --overwrite")
    atomic_write.check_writable(output)


if __name__ == "__main__":
    runner.run_launcher(main)
