"""Decoding an image file to upright RGB pixels, and resizing and cropping them for a network."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import UInt8

from jhash import limits
from jhash.errors import InputError, require_extra

if TYPE_CHECKING:
    from PIL.Image import Image

type ImagePath = str | os.PathLike[str]

# Pillow supports more formats, but decodes some, such as PostScript, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_MAX_ASPECT_RATIO = 32
_BITS_PER_SAMPLE_TAG, _PHOTOMETRIC_TAG, _ORIENTATION_TAG = 258, 262, 274
_WHITE_IS_ZERO = 0
# The member of Image.Transpose that reverses each EXIF orientation.
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def open_photo(path: ImagePath) -> "Image":
    """Returns the image at `path` as a viewer shows it: upright, 8-bit RGB, composited on white."""
    require_extra("encoders", "PIL")
    from PIL import Image, TiffImagePlugin, UnidentifiedImageError

    # Pillow can decode all 12-bit grayscale TIFFs, but lists only little-endian BlackIsZero.
    for byte_order, photometric in itertools.product((b"II", b"MM"), (0, 1)):
        layout = (byte_order, photometric, (1,), 1, (12,), ())
        TiffImagePlugin.OPEN_INFO.setdefault(layout, ("I;16", "I;12"))
    try:
        # Given a file name, Pillow memory-maps the file, which corrupts a rotated TIFF.
        with Path(path).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            transposition = _read_transposition(image)
            rgb_image = _convert_to_rgb(image)
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} has more than {limits.MAX_IMAGE_PIXELS:,} pixels; downscale it"
        ) from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image in a supported format; save it as PNG") from error
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many exception types for a corrupt file.
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the image {path}: {reason}") from error
    return rgb_image.transpose(Image.Transpose[transposition]) if transposition else rgb_image


class Crop(NamedTuple):
    """Resizes an image, then takes its central square.

    Attributes:
        size: The side of the square.
        resize_size: The shorter side after the resize.
        keep_aspect_ratio: If False, the longer side is also resized to `resize_size`.
        resample: A Pillow filter.
        round_offset: Rounds a fractional crop offset: down in transformers, to even in timm.
    """

    size: int
    resize_size: int
    keep_aspect_ratio: bool
    resample: int
    round_offset: Callable[[float], int]

    def __call__(self, image: "Image") -> UInt8[np.ndarray, "size size 3"]:
        width = height = self.resize_size
        if self.keep_aspect_ratio:
            shorter_side = min(image.size)
            max_side = _MAX_ASPECT_RATIO * shorter_side
            if max(image.size) > max_side:
                # Resizing all of a very elongated image could allocate gigabytes.
                image = self._crop_centre(image, *(min(side, max_side) for side in image.size))
            width, height = (self.resize_size * side // shorter_side for side in image.size)
        image = image.resize((width, height), self.resample)
        return np.asarray(self._crop_centre(image, self.size, self.size))

    def _crop_centre(self, image: "Image", width: int, height: int) -> "Image":
        left = self.round_offset((image.width - width) / 2)
        top = self.round_offset((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))


def _read_transposition(image: "Image") -> str | None:
    """Reads the orientation alone. `exif_transpose` rewrites all tags and fails on invalid ones."""
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # The EXIF parser raises many exception types for a corrupt block.
        return None


def _convert_to_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode[0] in "IF":
        image = Image.fromarray(_scale_deep_grayscale(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scale_deep_grayscale(image: "Image") -> UInt8[np.ndarray, "h w"]:
    """Scales samples of more than 8 bits, which Pillow clips at 255 and never inverts."""
    tags = getattr(image, "tag_v2", {})
    bit_count = min(tags.get(_BITS_PER_SAMPLE_TAG, (16,))[0], 16)
    samples = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
    max_value = max(samples.max(), 1 if image.mode == "F" else 2**bit_count - 1)
    if tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
        samples = max_value - samples
    return (samples * (255 / max_value)).round().astype(np.uint8)
