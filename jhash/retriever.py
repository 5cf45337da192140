"""`Retriever`: encoders, a model and an index, from images, texts or vectors to hits."""

import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jhash import encoders as pretrained
from jhash.data.encoder_spec import get_paired_spec
from jhash.errors import InputError
from jhash.indexing.duplicates import find_duplicate_rows
from jhash.indexing.filters import Where
from jhash.indexing.index import Index
from jhash.indexing.new_items import add_batch_axis
from jhash.indexing.queries import (
    HAMMING_METRIC,
    Hit,
    Search,
    SearchOptions,
    collect_hits,
    require_model,
)
from jhash.model import Model, encode
from jhash.progress import Progress
from jhash.storage.paths import PathLike
from jhash.storage.remote import RemotePath

if TYPE_CHECKING:
    from jhash.data import Dataset, Reader
    from jhash.encoders import Encoder

type EncoderChoices = Mapping[str, "Encoder | str | os.PathLike[str]"]


class Retriever:
    """Embeds, encodes, indexes and searches items. Threads may share one.

    Args:
        model: The hash functions. By default the index's model; with neither, the first
            `add_items` fits the `additive` method to its items.
        index: The items so far. By default, the first `add_items` creates one.
        encoders: An `Encoder`, or a name for `load_encoder`, for each view. By default, those that
            the model records; with no model, SigLIP for images and MiniLM for texts.
        readers: `Reader`s of further file formats, for the paths given to `add_items`.
        store_vectors: Whether a new index also stores the features as float16, for rescoring.
    """

    def __init__(
        self,
        model: Model | None = None,
        index: Index | None = None,
        encoders: EncoderChoices | None = None,
        *,
        readers: Sequence["Reader"] = (),
        store_vectors: bool = False,
    ) -> None:
        if not isinstance(model, Model | None):
            raise InputError(
                f"model is a {type(model).__name__}; pass a Model from jhash.fit or jhash.load"
            )
        if index is not None:
            index.attach_model(model)
        self.model = model or (None if index is None else index.model)
        self.index = index
        self._encoders, self._readers = dict(encoders or {}), tuple(readers)
        self._store_vectors, self._write_lock = store_vectors, threading.Lock()

    def add_items(
        self,
        items: "Dataset | PathLike | Sequence[Any] | Float[Any, 'n d']",
        view: str | None = None,
        *,
        id_column: str | None = None,
        detail_columns: str | Sequence[str] = (),
        upsert: bool = False,
        bits: int | None = None,
        progress: Progress = iter,
    ) -> int:
        """Indexes `items` with their ids, captions, paths and details, and returns their number.

        Args:
            items: A `Dataset`; a directory or table of images or texts, as `read_collection` takes;
                a file of features, as `load_dataset` takes; an array of features; or a list of
                texts or of image paths, as `view` says.
            view: The view to index. By default the one indexed so far, or else the image.
            id_column: A file's column of ids, if it has no conventional name such as id.
            detail_columns: A file's columns to keep as details. Columns that the index already
                holds are always read.
            upsert: Whether an item replaces one with the same id. Otherwise that is an error.
            bits: The code length of the model to fit, if there is none yet.
            progress: Wraps the batches of each stage, like `tqdm.tqdm`.
        """
        # A process that only searches never imports the readers.
        from jhash.data import Dataset
        from jhash.indexing import ingestion

        with self._write_lock:
            model = self.model if self.index is None else require_model(self.model)
            if model is not None and bits not in (None, model.bits):
                raise InputError(f"bits is {bits}, but the model has {model.bits}; omit bits")
            if isinstance(items, str | os.PathLike | RemotePath):
                items = self._read_items(items, id_column, detail_columns)
            elif id_column or detail_columns:
                raise InputError(
                    f"id_column={id_column!r} and detail_columns={detail_columns!r} name a file's "
                    "columns; for arrays, pass Dataset({view: features}, ids=, details=)"
                )
            elif isinstance(items, list | tuple | np.ndarray) and not len(items):
                return 0
            elif not isinstance(items, Dataset):
                only_view = model.resolve_view(None) if model and len(model.hashers) == 1 else None
                items = ingestion.build_dataset(items, view or self._indexed_view or only_view)
            if items.neighbours is not None:  # A benchmark file, which also holds its queries.
                items = items.select(items.database)
            ingestion.check_ids(items, is_upsert=upsert and self.index is not None)
            model_views = None if model is None else model.hashers
            view = ingestion.choose_view(items, model_views, view or self._indexed_view)
            if not items.views:
                items = self._embed_collection(items, view, progress)
            features, spec = items.views[view], items.encoders.get(view)
            model = model or _fit_model(features, view, spec, bits, progress)
            model.check_encoder(view, spec)
            codes = encode(model, features, view, progress=progress)
            self._store_items(model, items, view, codes, upsert)
            return len(codes)

    def search_items(
        self, items: Sequence[Any], view: str, k: int = 10, options: SearchOptions | None = None
    ) -> list[list[Hit]]:
        """Returns the k best hits for each of `items`: texts or image paths, as `view` says."""
        items = [items] if isinstance(items, str | os.PathLike) else list(items)
        self._require_index()
        if view not in (model := require_model(self.model)).hashers:
            raise InputError(
                f"the model has no {view} view (its views: {', '.join(model.hashers)}); query by "
                "features (--vectors), index images or texts with --input and no --model, or "
                "train a two-view method such as fused"
            )
        if not items:
            return []
        features = pretrained.encode_queries(self._get_encoder(view), items)
        if view == "text" and (is_blank := ~features.any(axis=1)).any():
            raise InputError(f"no word of {items[is_blank.argmax()]!r} is in the vocabulary")
        return self.search_features(features, view, k, options)

    def search_features(
        self,
        features: Float[Any, "*q d"],
        view: str | None = None,
        k: int = 10,
        options: SearchOptions | None = None,
    ) -> list[list[Hit]]:
        """Returns the k best hits for each row of `features`, by default of the indexed view."""
        index, model = self._require_index(), require_model(self.model)
        view = model.resolve_view(view or index.view)
        features, _ = add_batch_axis(features, len(dict(model.shapes)[view]))
        search = Search(index.snapshot, model, index.view, view, options or SearchOptions())
        return search.find_hits(k, features=features)

    def search_ids(
        self, ids: Any, k: int = 10, options: SearchOptions | None = None
    ) -> list[list[Hit]]:
        """Returns the k best hits for each of the indexed items with `ids`, which finds itself."""
        index, options = self._require_index(), options or SearchOptions()
        search = Search(index.snapshot, self.model, index.view, index.view, options)
        return search.find_hits(k, query_rows=search.snapshot.table.require_rows(ids))

    def find_duplicates(
        self, radius: int = 0, *, where: Where | None = None, allowed_ids: Any = None
    ) -> list[list[Hit]]:
        """Returns the groups of `Index.find_duplicates`, with distances from the first item."""
        snapshot = self._require_index().snapshot
        rows = snapshot.find_matching_rows(where, allowed_ids)
        codes = snapshot.table.codes.read_rows(rows)
        groups = find_duplicate_rows(codes, radius)
        distances = [np.bitwise_count(codes[one] ^ codes[one[0]]).sum(axis=1) for one in groups]
        return collect_hits(
            snapshot.table, distances, [rows[one] for one in groups], HAMMING_METRIC
        )

    def save_index(self, path: PathLike, *, overwrite: bool = True) -> None:
        """Saves the index, which holds the model, as `Index.save` does."""
        self._require_index().save(path, overwrite=overwrite)

    @classmethod
    def load_index(
        cls,
        path: PathLike,
        encoders: EncoderChoices | None = None,
        *,
        readers: Sequence["Reader"] = (),
        networks: Sequence[Any] = (),
    ) -> "Retriever":
        """Returns a retriever of the index at `path`. `networks` is as for `jhash.load`."""
        return cls(None, Index.load(path, networks=networks), encoders, readers=readers)

    @property
    def _indexed_view(self) -> str | None:
        return None if self.index is None else self.index.view

    def _require_index(self) -> Index:
        if self.index is None:
            raise InputError("the retriever has no items; call add_items first")
        return self.index

    def _read_items(
        self, path: PathLike, id_column: str | None, detail_columns: str | Sequence[str]
    ) -> "Dataset":
        from jhash.indexing import ingestion

        can_embed = self.model is None or bool(self.model.encoders or self._encoders)
        names = [detail_columns] if isinstance(detail_columns, str) else detail_columns
        indexed = () if self.index is None else self.index.detail_names
        return ingestion.read_items(path, can_embed, self._readers, id_column, names, indexed)

    def _store_items(
        self, model: Model, items: "Dataset", view: str, codes: np.ndarray, upsert: bool
    ) -> None:
        from jhash.indexing import ingestion

        features, details = items.views[view], ingestion.collect_details(items)
        if self.index is None:
            vectors = features if self._store_vectors else None
            index = Index(codes, items.ids, model=model, details=details, vectors=vectors)
            index.about["view"] = view
            self.model, self.index = model, index
        else:
            table = self.index.snapshot.table
            vectors = features if self._store_vectors or table.vectors is not None else None
            if vectors is not None and self._indexed_view not in (None, view):
                raise InputError(
                    f"view is {view!r}, but the stored vectors are of {self._indexed_view!r}"
                )
            add = self.index.upsert_items if upsert else self.index.add
            add(
                codes,
                ingestion.resolve_path_ids(table, items),
                details=ingestion.match_detail_types(table, details),
                vectors=vectors,
            )

    def _get_encoder(self, view: str, corpus: Any = ()) -> "Encoder":
        """Returns the encoder of `view`, which is loaded at its first use."""
        if self.model is None:
            is_text = view == "text"
            default = (
                pretrained.DEFAULT_TEXT_ENCODER if is_text else pretrained.DEFAULT_JOINT_ENCODER
            )
        else:
            default = dict(self.model.encoders).get(view, "")
        encoder = self._encoders.get(view, default)
        if not callable(encoder):
            if not encoder:
                raise InputError(
                    f"the model does not record the encoder of its {view} features; pass features "
                    "or encoders=, or train on a file from jhash embed"
                )
            encoder = self._encoders[view] = pretrained.load_encoder(encoder, view, corpus=corpus)
        if encoder.view != view:
            raise InputError(f"encoders[{view!r}] has the view {encoder.view!r}; pass another")
        if self.model is not None:
            self.model.check_encoder(view, encoder.spec)
        return encoder

    def _embed_collection(self, collection: "Dataset", view: str, progress: Progress) -> "Dataset":
        from jhash.encoders.embedding import embed

        encoder = self._get_encoder(view, () if view == "image" else collection.captions)
        unlabelled = dataclasses.replace(collection, labels=None, class_names=None)
        image_encoder, text_encoder = (encoder, None) if view == "image" else (None, encoder)
        return embed(unlabelled, image_encoder, text_encoder, progress)


def _fit_model(
    features: Any, view: str, spec: str | None, bits: int | None, progress: Progress
) -> Model:
    """Returns an additive model, which also serves the other view of a joint encoder."""
    from jhash.methods.additive import fit_vector_model

    if len(features.shape) != 2:
        raise InputError(
            f"the {view} view has shape {features.shape}, and a model can be fitted to vectors "
            "only; embed the images first, or pass a trained model"
        )
    specs = {view: spec} if spec else {}
    if spec and (paired_spec := get_paired_spec(spec)):
        specs["text" if view == "image" else "image"] = paired_spec
    return fit_vector_model(features, view, encoders=specs, bits=bits, progress=progress)
