"""Encoders that turn images and texts into features. Pretrained ones need the `encoders` extra."""

import lazy_loader

DEFAULT_IMAGE_ENCODER = "facebook/dinov2-small"
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# Embeds images and texts in one space.
DEFAULT_JOINT_ENCODER = "google/siglip-base-patch16-224"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
