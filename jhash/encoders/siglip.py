"""The image encoder and the text encoder of a SigLIP checkpoint."""

import string
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float

from jhash.encoders.images import ImageEncoder
from jhash.encoders.interface import Encoder, check_items, choose_encoder_batch_size
from jhash.encoders.preprocessing import read_transformers_preprocessing
from jhash.encoders.tokenization import TextTokenizer
from jhash.errors import InputError
from jhash.networks import siglip
from jhash.networks.pretrained import Pretrained
from jhash.progress import Progress
from jhash.runtime.batching import Batch, map_batches
from jhash.runtime.devices import jit_with_wide_vectors

_MAX_CPU_BATCH_SIZE = 16

_compute_image_features = jit_with_wide_vectors(siglip.compute_image_features)
_compute_text_features = jit_with_wide_vectors(siglip.compute_text_features)


def build_siglip_encoder(pretrained: Pretrained, view: str | None = None) -> Encoder:
    """The `EncoderFactory` for SigLIP. It reads only the weights of `view`, by default "image"."""
    if view == "text":
        return SiglipTextEncoder(pretrained)
    crop, normalization = read_transformers_preprocessing(pretrained, "Siglip")
    weights = siglip.load_vision_tower(pretrained, crop.size)
    return ImageEncoder(
        pretrained.build_spec("image"),
        crop,
        lambda pixels: _compute_image_features(weights, pixels, normalization),
        weights.probe.nbytes,
    )


class SiglipTextEncoder:
    """Maps texts to unit vectors in the space of the same checkpoint's image encoder."""

    view = "text"

    def __init__(self, pretrained: Pretrained) -> None:
        self.spec = pretrained.build_spec("text")
        self._network = siglip.load_text_tower(pretrained)
        self._length = len(self._network.position_embeddings)
        config = pretrained.read_config("tokenizer_config.json")
        config.get_supported("padding_side", "right")
        self._tokenizer = TextTokenizer(pretrained, self._length, config.get("do_lower_case", True))
        # SigLIP 1 was trained without punctuation, but its tokenizer.json keeps /, < and >.
        removes_punctuation = config.get("tokenizer_class") == "SiglipTokenizer"
        self._translation = str.maketrans("", "", string.punctuation * removes_punctuation)
        self._padding_id = self._tokenizer.get_token_id(config["pad_token"])
        if self._padding_id is None:
            raise InputError(
                f"{config.source} has pad_token={config['pad_token']!r}, which is not in "
                "tokenizer.json; use the model's own tokenizer files"
            )

    def __call__(self, items: Sequence[str], progress: Progress = iter) -> Float[np.ndarray, "n d"]:
        """Returns one row for each text in `items`, truncated to the model's sequence length."""
        check_items(items, "texts", (str,))
        sequences = self._tokenizer.tokenize_texts(
            [text.translate(self._translation) for text in items]
        )

        def encode_batch(batch: Batch) -> Array:
            token_ids = np.full((batch.size, self._length), self._padding_id, np.int32)
            for row, sequence in enumerate(sequences[batch.start : batch.stop]):
                token_ids[row, : len(sequence)] = sequence
            return _compute_text_features(self._network, token_ids)

        batch_size = choose_encoder_batch_size(len(items), _MAX_CPU_BATCH_SIZE)
        return map_batches(encode_batch, range(len(items)), batch_size, progress)
