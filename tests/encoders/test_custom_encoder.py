"""Adds an encoder from outside the package: a factory and an `encoders=` argument."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import jhash
from jhash.encoders import encode_queries, load_encoder


class ByteEncoder:
    """Averages a vector for each byte of a text."""

    view = "text"

    def __init__(self, pretrained, view):
        self.table = pretrained.read_tensors()["table"]
        self.spec = pretrained.build_spec()

    def __call__(self, items, progress=iter):
        return np.array([self.table[list(text.encode())].mean(axis=0) for text in progress(items)])


def test_external_encoder_embeds_collection_and_reloads_from_spec(tmp_path):
    encoders = {"bytes": ByteEncoder}
    (tmp_path / "config.json").write_text('{"model_type": "bytes"}')
    save_file({"table": np.arange(256.0)[:, None]}, tmp_path / "model.safetensors")
    (tmp_path / "texts.csv").write_text("text\nac\nd\n")
    with pytest.raises(jhash.InputError, match="architecture 'bytes'"):
        load_encoder(tmp_path)

    collection = jhash.read_collection(tmp_path / "texts.csv")
    dataset = jhash.embed(collection, text_encoder=load_encoder(tmp_path, encoders=encoders))
    assert dataset.views["text"].tolist() == [[98], [100]]
    reloaded = load_encoder(dataset.encoders["text"], encoders=encoders)
    assert encode_queries(reloaded, ["e"]).tolist() == [[101]]
