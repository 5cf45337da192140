"""Computing the features of a collection's images, texts and class names."""

import dataclasses
import os
import re
import warnings

import numpy as np

from jhash.data import Dataset
from jhash.data.word_vectors import convert_class_name_to_words
from jhash.encoders import DEFAULT_IMAGE_ENCODER, DEFAULT_TEXT_ENCODER
from jhash.encoders.bag_of_words import BagOfWords
from jhash.encoders.interface import Encoder, encode_queries
from jhash.encoders.loading import load_encoder
from jhash.errors import InputError
from jhash.progress import Progress

type EncoderLike = Encoder | str | os.PathLike[str]


def embed(
    collection: Dataset,
    image_encoder: EncoderLike | None = DEFAULT_IMAGE_ENCODER,
    text_encoder: EncoderLike | None = DEFAULT_TEXT_ENCODER,
    progress: Progress = iter,
) -> Dataset:
    """Returns `collection` with an image view of its paths and a text view of its captions.

    An item whose image cannot be read is dropped, with a warning.

    Args:
        collection: The result of `read_collection`.
        image_encoder: An `Encoder`, a name for `load_encoder`, or None to omit the image view.
        text_encoder: The same for the text view. It also embeds the class names, unless it is a
            bag of words or the names are all numbers or WordNet ids.
        progress: Wraps the list of batches.
    """
    # The images take longest, so every other step that can fail runs before them.
    loaded_image_encoder = None
    if image_encoder and collection.paths is not None:
        _check_any_path_exists(collection.paths)
        loaded_image_encoder = _resolve_encoder(image_encoder, "image", collection)
    elif not text_encoder or collection.captions is None:
        raise InputError("there is nothing to embed; give images or texts, and an encoder for them")
    if text_encoder:
        collection = _embed_texts(collection, text_encoder, progress)
    if loaded_image_encoder:
        collection = _embed_images(collection, loaded_image_encoder, progress)
    return collection


def embed_class_names(dataset: Dataset, encoder: EncoderLike = DEFAULT_TEXT_ENCODER) -> Dataset:
    """Returns `dataset` with `class_vectors`, `[classes, d]`: its class names, embedded as queries.

    Args:
        dataset: A data set whose `class_names` are words.
        encoder: A text `Encoder`, or a name for `load_encoder`.
    """
    if not _has_descriptive_class_names(dataset):
        raise InputError("the classes have no names to make vectors from; give --class_names")
    texts = [convert_class_name_to_words(name) for name in np.asarray(dataset.class_names).tolist()]
    class_vectors = encode_queries(_resolve_encoder(encoder, "text", dataset), texts)
    return dataclasses.replace(dataset, class_vectors=class_vectors)


def _has_descriptive_class_names(dataset: Dataset) -> bool:
    """Returns False if the names are absent, or all numbers or WordNet ids such as n01440764."""
    names = [] if dataset.class_names is None else dataset.class_names.tolist()
    return not all(re.fullmatch(r"n?[-.\d]+", name) for name in names)


def _embed_texts(collection: Dataset, source: EncoderLike, progress: Progress) -> Dataset:
    has_class_names = _has_descriptive_class_names(collection)
    if collection.captions is None and not has_class_names:
        return collection
    encoder = _resolve_encoder(source, "text", collection)
    # Bag-of-words vectors of class names are orthogonal, so they carry no class similarity.
    if has_class_names and not isinstance(encoder, BagOfWords):
        collection = embed_class_names(collection, encoder)
    if collection.captions is None:
        return collection
    return _add_view(collection, encoder, encoder(collection.captions.tolist(), progress))


def _embed_images(collection: Dataset, encoder: Encoder, progress: Progress) -> Dataset:
    paths = np.asarray(collection.paths).tolist()
    if empty_count := paths.count(""):
        message = f"skipped: {empty_count} of {len(paths)} items have an empty image path"
        warnings.warn(message, stacklevel=3)
    unique_paths = list(dict.fromkeys(filter(None, paths)))
    if hasattr(encoder, "encode_readable"):
        features, is_readable = encoder.encode_readable(unique_paths, progress)
    else:
        features, is_readable = encoder(unique_paths, progress), np.ones(len(unique_paths), bool)
    if not is_readable.any():
        raise InputError(f"none of the {len(unique_paths)} images can be read; see the warnings")
    readable_paths = np.array(unique_paths)[is_readable].tolist()
    row_by_path = {path: row for row, path in enumerate(readable_paths)}
    feature_rows = np.array([row_by_path.get(path, -1) for path in paths])
    if (feature_rows < 0).any():
        collection = collection.select(np.flatnonzero(feature_rows >= 0))
    if len(features) < len(collection):
        features = features[feature_rows[feature_rows >= 0]]
    return _add_view(collection, encoder, features)


def _add_view(collection: Dataset, encoder: Encoder, features: np.ndarray) -> Dataset:
    return dataclasses.replace(
        collection,
        views=dict(sorted((collection.views | {encoder.view: features}).items())),
        encoders=collection.encoders | {encoder.view: encoder.spec},
    )


def _resolve_encoder(source: EncoderLike, view: str, collection: Dataset) -> Encoder:
    if isinstance(source, str | os.PathLike):
        # A vocabulary is learned from the training rows only.
        corpus = () if collection.captions is None else collection.captions[collection.train]
        return load_encoder(source, view, corpus=corpus)
    if source.view != view:
        raise InputError(f"{view}_encoder has view={source.view!r}; pass an encoder of {view}s")
    return source


def _check_any_path_exists(paths: np.ndarray) -> None:
    if not any(map(os.path.isfile, paths)):
        raise InputError(
            f"none of the {len(paths)} images exists, such as {next(filter(None, paths), '')}; "
            "give the directory that holds them as --root"
        )
