"""Queries an index by sentences, images, its own items or vectors, or lists its duplicates.

jhash search --index=photos.index --text="sunset over the sea" --output=sunset.html
jhash search --index=photos.index --photo=query.jpg --k=5
jhash search --index=docs.index --vectors=queries.npy --where language=en --format=jsonl
jhash search --index=photos.index --duplicates --radius=8 --output=duplicates.html
"""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from absl import flags

import jhash
from jhash.cli import host_flags, runner
from jhash.errors import InputError

if TYPE_CHECKING:
    from jhash.report.hits import HitList

FLAGS = flags.FLAGS
flags.DEFINE_string("index", None, "The index's directory or bucket URL.", required=True)
flags.DEFINE_multi_string("text", [], "Query by this sentence. Repeatable.")
flags.DEFINE_multi_string("photo", [], "Query by this image file. Repeatable.")
flags.DEFINE_multi_string("id", [], "Query by the indexed item with this id. Repeatable.")
flags.DEFINE_string("vectors", None, "Query by each row of this file, or file:key, of features.")
flags.DEFINE_integer("k", 10, "The number of hits for each query.", 1)
flags.DEFINE_multi_string(
    "where",
    [],
    "Search only items with this detail: name=value, or name>=number (also >, <=, <). "
    "Repeatable; several values of one name are alternatives.",
)
flags.DEFINE_string("output", None, "Write to this file, in place of printing.")
flags.DEFINE_enum(
    "format",
    None,
    ["table", "jsonl", "csv", "html"],
    "By default from --output's suffix, or a table.",
)
flags.DEFINE_bool("overwrite", False, "Replace the --output file if it exists.")
flags.DEFINE_bool(
    "duplicates", False, "In place of a query: list the groups of items within --radius (or 0)."
)
flags.DEFINE_integer("radius", None, "In place of --k: all items within this Hamming distance.", 0)
flags.DEFINE_string(
    "rescore",
    "auto",
    "What ranks the Hamming shortlist: `bits`, `none`, or a file or file:key of the indexed "
    "features. `auto` uses stored vectors, or else the bits if the model has a decoder.",
)
flags.DEFINE_integer("shortlist", None, "The length of that shortlist.", 1)
flags.DEFINE_enum(
    "metric",
    None,
    ["cosine", "inner_product", "euclidean"],
    "The score of rescoring. By default, cosine.",
)
flags.DEFINE_string(
    "view", None, "The view of --vectors. By default the one that the file names, or was indexed."
)
flags.DEFINE_multi_string(
    "network", [], "file.py:Class of the model's own flax network. Repeat it for each view."
)

_FORMAT_BY_SUFFIX = {"htm": "html", "json": "jsonl", "ndjson": "jsonl"}


def main() -> None:
    check_flags()
    host_flags.join_hosts()
    from jhash.report import escape, hits
    from jhash.runtime import hosts
    from jhash.storage import atomic_write

    networks: tuple[object, ...] = ()
    if FLAGS.network:  # The loader imports every method.
        from jhash.experiment.method_loader import load_networks

        networks = load_networks(",".join(FLAGS.network))
    results = list(run_queries(jhash.Retriever.load_index(FLAGS.index, networks=networks)))
    suffix = (FLAGS.output or "").rpartition(".")[2].lower()
    format_name = FLAGS.format or _FORMAT_BY_SUFFIX.get(suffix, suffix)
    text = hits.FORMATS.get(format_name, hits.format_table)(results)
    if not FLAGS.output:
        sys.stdout.write(escape.escape_controls(text))
    elif hosts.is_writer():
        atomic_write.write_text(FLAGS.output, text)
        print(f"wrote {FLAGS.output}")


def check_flags() -> None:
    from jhash.storage import atomic_write, paths

    has_query = FLAGS.text or FLAGS.photo or FLAGS.id or FLAGS.vectors
    if not (has_query or FLAGS.duplicates):
        raise InputError("there is no query; give --text, --photo, --id, --vectors or --duplicates")
    has_rescoring = FLAGS.rescore not in ("auto", "none") or FLAGS.shortlist or FLAGS.metric
    if FLAGS.duplicates and (has_query or has_rescoring):
        raise InputError("--duplicates compares all items by Hamming distance; give it no query")
    if has_rescoring and FLAGS.radius is not None:
        raise InputError("--rescore, --shortlist and --metric rank a shortlist; omit --radius")
    if FLAGS.output:
        if paths.resolve_path(FLAGS.output).exists() and not FLAGS.overwrite:
            raise InputError(f"{FLAGS.output} exists; choose another --output, or add --overwrite")
        atomic_write.check_writable(FLAGS.output)


def run_queries(retriever: "jhash.Retriever") -> Iterator["HitList"]:
    from jhash.indexing import text_arguments
    from jhash.indexing.queries import RESCORE_MODES
    from jhash.report.hits import HitList

    index = retriever.index
    assert index is not None
    where = text_arguments.parse_conditions(index, FLAGS.where)
    if FLAGS.duplicates:
        groups = retriever.find_duplicates(FLAGS.radius or 0, where=where)
        yield from (HitList(number, hits, kind="group") for number, hits in enumerate(groups, 1))
        return
    is_mode = FLAGS.rescore in RESCORE_MODES
    options = jhash.SearchOptions(
        where=where,
        radius=FLAGS.radius,
        rescore=FLAGS.rescore
        if is_mode
        else text_arguments.read_indexed_vectors(index, FLAGS.rescore),
        shortlist=FLAGS.shortlist,
        metric=FLAGS.metric,
    )
    if FLAGS.text:
        found = retriever.search_items(FLAGS.text, "text", FLAGS.k, options)
        yield from map(HitList, FLAGS.text, found)
    if FLAGS.photo:
        found = retriever.search_items(FLAGS.photo, "image", FLAGS.k, options)
        yield from map(HitList, FLAGS.photo, found, FLAGS.photo)
    if FLAGS.id:
        ids = text_arguments.parse_ids(index, FLAGS.id)
        image_paths = index.lookup(ids).get("path", [None] * len(ids))
        yield from map(HitList, ids, retriever.search_ids(ids, FLAGS.k, options), image_paths)
    if FLAGS.vectors:
        names, features, view = text_arguments.read_query_vectors(index, FLAGS.vectors, FLAGS.view)
        yield from map(HitList, names, retriever.search_features(features, view, FLAGS.k, options))


if __name__ == "__main__":
    runner.run_launcher(main)
