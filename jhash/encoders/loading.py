"""The table of supported architectures, and loading an encoder by name, directory or spec."""

import os
from collections.abc import Iterable, Mapping

from jhash import limits
from jhash.data.encoder_spec import EncoderSpec
from jhash.encoders import images
from jhash.encoders.bag_of_words import BagOfWords, select_frequent_words
from jhash.encoders.interface import Encoder, EncoderFactory
from jhash.encoders.sentences import SentenceEncoder
from jhash.encoders.siglip import build_siglip_encoder
from jhash.errors import InputError
from jhash.networks.pretrained import Pretrained
from jhash.networks.resnet import TIMM_ARCHITECTURES

# A key is the `model_type` (transformers) or the `architecture` (timm) in a model's config.json.
ENCODERS: dict[str, EncoderFactory] = {
    "bert": SentenceEncoder,
    "dinov2": images.build_dinov2_encoder,
    "mpnet": SentenceEncoder,
    "resnet": images.build_resnet_encoder,
    "siglip": build_siglip_encoder,
    "vit": images.build_vit_encoder,
    **dict.fromkeys(TIMM_ARCHITECTURES, images.build_timm_resnet_encoder),
}


def load_encoder(
    name: str | os.PathLike[str],
    view: str | None = None,
    encoders: Mapping[str, EncoderFactory] = ENCODERS,
    corpus: Iterable[str] = (),
) -> Encoder:
    """Returns the encoder that `name` identifies.

    Args:
        name: A model on the Hugging Face hub, a directory with a model's files, `pixels[:SIZE]`,
            `bag-of-words[:WORDS]`, or an encoder's `spec`. A spec loads its recorded revision,
            and raises `InputError` if the checksum of the weights differs.
        view: "image" or "text". It selects one encoder of an image-text model; the default is the
            spec's view, or else "image". Any other model must have this view.
        encoders: Factories by architecture, which extend or override `ENCODERS`.
        corpus: The texts from which a new bag of words takes its vocabulary.
    """
    if view not in (None, "image", "text"):
        raise InputError(f"view={view!r} has no encoder; pass 'image' or 'text'")
    name = os.fspath(name)
    is_spec = name.startswith("{")
    spec = EncoderSpec.parse_json(name) if is_spec else EncoderSpec(name)
    kind = spec.name.partition(":")[0]
    encoder: Encoder
    if kind == "pixels":
        max_size = int(limits.MAX_IMAGE_PIXELS**0.5)
        encoder = images.build_pixel_encoder(_parse_size(spec.name, 224, max_size))
    elif kind == "bag-of-words":
        word_count = _parse_size(spec.name, 1000, limits.MAX_ROWS)
        encoder = BagOfWords(spec.vocabulary or select_frequent_words(corpus, word_count))
    else:
        pretrained = Pretrained(spec if is_spec else name)
        encoder = _select_factory(pretrained, {**ENCODERS, **encoders})(
            pretrained, view or spec.view
        )
    if view not in (None, encoder.view):
        raise InputError(f"{spec.name} encodes {encoder.view}s; name another as the {view} encoder")
    return encoder


def _select_factory(
    pretrained: Pretrained, encoders: Mapping[str, EncoderFactory]
) -> EncoderFactory:
    config = pretrained.read_config()
    architecture = config.get("model_type") or config.get("architecture")
    if architecture not in encoders:
        raise InputError(
            f"{pretrained.name} has the architecture {architecture!r}; "
            f"use a model with one of {', '.join(sorted(encoders))}"
        )
    return encoders[architecture]


def _parse_size(name: str, default_size: int, max_size: int) -> int:
    digits = name.partition(":")[2] or str(default_size)
    if not (digits.isdecimal() and 1 <= float(digits) <= max_size):
        raise InputError(f"{name!r} needs an integer from 1 to {max_size:,} after the colon")
    return int(digits)
