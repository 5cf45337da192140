"""Embedding images and texts, from files and strings to features, beside transformers."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import jhash
from benchmarks.timing import Comparison, compare
from jhash.encoders import DEFAULT_IMAGE_ENCODER, DEFAULT_TEXT_ENCODER, load_encoder

IMAGE_COUNT = 32
TEXT_COUNT = 512


def run() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as directory:
        yield _compare_images(_make_images(Path(directory)))
    captions = np.asarray(jhash.load_dataset().captions)
    yield _compare_texts(
        np.random.default_rng(0).choice(captions, TEXT_COUNT, replace=False).tolist()
    )


def _compare_images(paths: list[Path]) -> Comparison:
    ours = load_encoder(DEFAULT_IMAGE_ENCODER)
    processor = transformers.AutoImageProcessor.from_pretrained(DEFAULT_IMAGE_ENCODER)
    model = transformers.AutoModel.from_pretrained(DEFAULT_IMAGE_ENCODER)

    @torch.inference_mode()
    def embed_with_peer() -> np.ndarray:
        features = []
        for start in range(0, len(paths), 8):
            images = [Image.open(path) for path in paths[start : start + 8]]
            features.append(model(**processor(images, return_tensors="pt")).pooler_output)
        return torch.cat(features).numpy()

    work = f"embed {len(paths)} JPEGs of 640 x 480 with DINOv2-small"
    return compare(work, lambda: ours(paths), {"transformers": embed_with_peer}, _check_agreement)


def _compare_texts(texts: list[str]) -> Comparison:
    ours = load_encoder(DEFAULT_TEXT_ENCODER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_TEXT_ENCODER)
    model = transformers.AutoModel.from_pretrained(DEFAULT_TEXT_ENCODER)

    @torch.inference_mode()
    def embed_with_peer() -> np.ndarray:
        # As in sentence-transformers: batches of 32, sorted by length to save padding.
        order = np.argsort([len(text) for text in texts])
        features = np.empty((len(texts), model.config.hidden_size), np.float32)
        for rows in np.split(order, range(32, len(texts), 32)):
            tokens = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
            states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
            features[rows] = torch.nn.functional.normalize(states.sum(dim=1)).numpy()
        return features

    work = f"embed {len(texts)} captions with all-MiniLM-L6-v2"
    return compare(work, lambda: ours(texts), {"transformers": embed_with_peer}, _check_agreement)


def _make_images(directory: Path) -> list[Path]:
    """Enlarged noise, which has a image's mixture of smooth areas and edges."""
    paths = [directory / f"{number}.jpg" for number in range(IMAGE_COUNT)]
    noise = np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, 48, 64, 3), np.uint8)
    for path, pixels in zip(paths, noise, strict=True):
        Image.fromarray(pixels).resize((640, 480)).save(path, quality=90)
    return paths


def _check_agreement(ours: np.ndarray, peer_result: np.ndarray) -> bool:
    # Where torchvision is installed, transformers resizes with it, and that rounds differently.
    errors = np.linalg.norm(ours - peer_result, axis=1) / np.linalg.norm(peer_result, axis=1)
    return bool(errors.max() < 0.02)
