import json
import os

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Padding, Tokenizer, Truncation, models, pre_tokenizers, processors

from jhash import InputError
from jhash.encoders import load_encoder

WORDS = ["[UNK]", "[CLS]", "[SEP]", "red", "blue", "cat", "dog", "sea", "lion"]


def write_json(path, contents):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(contents))


@pytest.fixture(scope="session")
def load_hub_encoder():
    """Calls `load_encoder`. A failed download skips the test, or fails it if CI is set."""

    def load_or_skip(name, view=None):
        try:
            return load_encoder(name, view)
        except InputError as error:
            if "cannot download" not in str(error) or os.environ.get("CI"):
                raise
            pytest.skip(str(error))

    return load_or_skip


@pytest.fixture(scope="session")
def waves(tmp_path_factory):
    """A lossless image with high-frequency detail and a fractional crop offset."""
    y, x = np.mgrid[:301, :452]
    channels = [x * y // 64, x + 3 * y, (x // 9 + y // 14) % 2 * 200]
    path = tmp_path_factory.mktemp("images") / "waves.png"
    Image.fromarray(np.dstack(channels).astype(np.uint8)).save(path)
    return path


@pytest.fixture
def tiny_bert(tmp_path):
    """The directory of a random two-layer sentence model, 8 wide, that takes 100 tokens."""
    directory = tmp_path / "bert"
    random = np.random.default_rng(0)
    shapes = {
        "embeddings.word_embeddings.weight": (len(WORDS), 8),
        "embeddings.position_embeddings.weight": (128, 8),
        "embeddings.token_type_embeddings.weight": (2, 8),
    }
    layers = {"embeddings.LayerNorm": (8,)}
    for prefix in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            layers[f"{prefix}.attention.{name}"] = (8, 8)
        layers[f"{prefix}.intermediate.dense"] = (16, 8)
        layers[f"{prefix}.output.dense"] = (8, 16)
        layers[f"{prefix}.attention.output.LayerNorm"] = layers[f"{prefix}.output.LayerNorm"] = (8,)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    config = {"num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-12}
    write_json(directory / "config.json", {"model_type": "bert", **config})
    write_json(directory / "modules.json", [{"type": "a.Transformer"}, {"type": "a.Pooling"}])
    write_json(directory / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    write_json(directory / "sentence_bert_config.json", {"max_seq_length": 100})
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        [{"ids": [1]}, {"seq": "A"}, {"ids": [2]}]
    )
    tokenizer.padding = Padding(length=20)
    tokenizer.truncation = Truncation(20)
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory
