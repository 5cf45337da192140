"""Rebuilds the bundled emoji data set with jhash's own encoders, and compares the two.

    sudo apt-get install fonts-noto-color-emoji unicode-data unicode-cldr-core
    python scripts/build_emoji.py --output=emoji.npz

The images are Noto Color Emoji (Google, OFL 1.1). The names, subgroups and keywords are
Unicode's emoji-test.txt and CLDR's English annotations (Unicode licence).
"""

import functools
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from absl import flags
from PIL import Image, ImageDraw, ImageFont

import jhash
from jhash import encoders
from jhash.cli import runner
from jhash.errors import InputError
from jhash.storage import atomic_write

FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
UNICODE = Path("/usr/share/unicode")
BUNDLED = Path(jhash.__file__).parent / "data" / "bundled" / "emoji.npz"
QUERY_COUNT = 300
UNSEEN_CLASSES = (
    "animal-bird",
    "cat-face",
    "clothing",
    "drink",
    "food-fruit",
    "musical-instrument",
    "place-building",
    "plant-flower",
    "tool",
    "transport-air",
)


class Emoji(NamedTuple):
    characters: str
    subgroup: str
    caption: str


def read_emoji() -> list[Emoji]:
    """Returns the fully qualified emoji that have keywords and no skin tone, in Unicode's order."""
    keywords = {
        annotation.get("cp"): (annotation.text or "").replace(" | ", ", ")
        for directory in ("annotations", "annotationsDerived")
        for annotation in ElementTree.parse(UNICODE / "cldr/common" / directory / "en.xml").iter()
        if annotation.tag == "annotation" and annotation.get("type") != "tts"
    }
    listing = (UNICODE / "emoji/emoji-test.txt").read_text(encoding="utf-8")
    emoji = []
    for section in listing.split("# subgroup: ")[1:]:
        subgroup = section.splitlines()[0]
        for characters, name in re.findall(r"; fully-qualified +# (\S+) E\S+ (.+)", section):
            # CLDR lists emoji without the emoji variation selector, U+FE0F.
            words = keywords.get(characters.replace("\ufe0f", ""))
            if words and "skin tone" not in name:
                emoji.append(Emoji(characters, subgroup, f"{name}: {words}"))
    return emoji


def draw_emoji(characters: str) -> Image.Image:
    """Returns one emoji on a white square of 160 pixels."""
    image = Image.new("RGB", (160, 160), "white")
    ImageDraw.Draw(image).text((12, 16), characters, font=_load_font(), embedded_color=True)
    return image


@functools.cache
def _load_font() -> ImageFont.FreeTypeFont:
    # The font has bitmaps of this one size. Raqm joins sequences, such as flags, into one image.
    return ImageFont.truetype(FONT, 109, layout_engine=ImageFont.Layout.RAQM)


def embed_images(emoji: list[Emoji]) -> np.ndarray:
    """Returns DINOv2 features of the uncropped images, since a crop removes an emoji's edges."""
    encoder = encoders.load_encoder(encoders.DEFAULT_IMAGE_ENCODER)
    assert isinstance(encoder, encoders.ImageEncoder)
    features = []
    for start in runner.make_progress_bar("images")(range(0, len(emoji), 8)):
        images = [draw_emoji(item.characters) for item in emoji[start : start + 8]]
        pixels = np.array([p.resize((224, 224), Image.Resampling.BICUBIC) for p in images])
        features.append(np.asarray(encoder.network(pixels)))
    return np.concatenate(features)


def build_arrays(emoji: list[Emoji]) -> dict[str, np.ndarray]:
    """Returns the arrays of the data file."""
    text_encoder = encoders.load_encoder(encoders.DEFAULT_TEXT_ENCODER)
    characters, subgroups, captions = zip(*emoji, strict=True)
    class_names, labels = np.unique(subgroups, return_inverse=True)
    class_vectors = text_encoder([name.replace("-", " ") for name in class_names])
    query, train = np.split(np.random.default_rng(0).permutation(len(emoji)), [QUERY_COUNT])
    return {
        "image": embed_images(emoji).astype(np.float16),
        "text": text_encoder(captions).astype(np.float16),
        "labels": labels.astype(np.int16),
        "class_names": class_names,
        "class_vectors": class_vectors.astype(np.float16),
        "ids": np.array(characters),
        "captions": np.array(captions),
        "query": np.sort(query),
        "train": np.sort(train),
        "database": np.sort(train),
        "unseen": np.searchsorted(class_names, UNSEEN_CLASSES),
    }


def describe_agreement(built: np.ndarray, bundled: np.ndarray) -> str:
    if built.shape != bundled.shape:
        return f"shape {built.shape} against {bundled.shape}"
    if built.dtype.kind != "f":
        return "equal" if np.array_equal(built, bundled) else "different"
    built, bundled = built.astype(float), bundled.astype(float)
    norms = np.linalg.norm(built, axis=1) * np.linalg.norm(bundled, axis=1)
    return f"lowest cosine {(np.vecdot(built, bundled) / norms).min():.6f}"


def main() -> None:
    output = Path(flags.FLAGS.output)
    if output.exists():
        raise InputError(f"{output} exists; remove it or choose another --output")
    arrays = build_arrays(read_emoji())
    with atomic_write.open_atomic_file(output) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
    with np.load(BUNDLED) as bundled:
        for key, built in arrays.items():
            print(f"{key}: {describe_agreement(built, bundled[key])}")


if __name__ == "__main__":
    # Defined here, so that importing `draw_emoji` adds no flag to another program.
    flags.DEFINE_string("output", "emoji.npz", "The file to write.")
    runner.run_launcher(main)
