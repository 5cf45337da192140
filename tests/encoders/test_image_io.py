import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from jhash import InputError, limits
from jhash.encoders import open_photo


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "png", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("I;16", 90 * 257, "png", (90, 90, 90)),
        ("I;16B", 90 * 257, "tiff", (90, 90, 90)),
        ("I", 90 * 257, "pgm", (90, 90, 90)),
        ("F", 0.2, "tiff", (51, 51, 51)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "png", (255, 204, 204)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("P", (10, 20, 30), "gif", (10, 20, 30)),
    ],
)
def test_open_photo_converts_every_mode_to_rgb(tmp_path, mode, colour, suffix, expected):
    path = tmp_path / f"image.{suffix}"
    Image.new(mode, (8, 8), colour).save(path)
    image = open_photo(path)
    assert (image.mode, image.getpixel((3, 3))) == ("RGB", expected)


def test_open_photo_composites_transparent_palette_entry_on_white(tmp_path):
    Image.new("P", (4, 4), (10, 20, 30)).save(tmp_path / "transparent.png", transparency=0)
    assert open_photo(tmp_path / "transparent.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_open_photo_applies_exif_orientation(tmp_path, suffix, orientation):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16, :8] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    # EXIF defines each value by the sides of the scene at which row 0 and column 0 are stored.
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]][(orientation - 1) % 4]
    Image.fromarray(stored.T if orientation > 4 else stored).save(
        tmp_path / f"rotated.{suffix}", exif=exif
    )
    image = np.asarray(open_photo(tmp_path / f"rotated.{suffix}"))
    np.testing.assert_array_equal(image[..., 0] > 127, upright > 127)


def test_open_photo_names_corrupt_file(tmp_path, waves):
    (tmp_path / "partial.png").write_bytes(waves.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"partial\.png.*truncated"):
        open_photo(tmp_path / "partial.png")
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"page\.jpg is not an image"):
        open_photo(tmp_path / "page.jpg")


def test_open_photo_rejects_too_many_pixels_from_header(tmp_path):
    (tmp_path / "huge.pgm").write_text("P5 11000 10000 255 ")
    with (
        pytest.warns(Image.DecompressionBombWarning),
        pytest.raises(InputError, match=f"more than {limits.MAX_IMAGE_PIXELS:,} pixels"),
    ):
        open_photo(tmp_path / "huge.pgm")


@pytest.mark.parametrize("byte_order", ["<", ">"])
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("bit_count", [8, 12, 16])
def test_open_photo_applies_tiff_bit_depth_and_photometric_tag(
    tmp_path, byte_order, white_is_zero, bit_count
):
    expected = np.array([[0, 51, 102, 255]])
    samples = (255 - expected if white_is_zero else expected) * (2**bit_count - 1) // 255
    data = np.packbits(samples.reshape(-1, 1) >> np.arange(bit_count)[::-1] & 1).tobytes()
    if bit_count == 16:
        data = samples.astype(f"{byte_order}u2").tobytes()
    tags = {256: 4, 257: 1, 258: bit_count, 262: int(not white_is_zero), 273: 8, 279: len(data)}
    contents = b"II" if byte_order == "<" else b"MM"
    contents += struct.pack(f"{byte_order}HI", 42, 8 + len(data)) + data
    contents += struct.pack(f"{byte_order}H", len(tags))
    for tag, value in tags.items():
        contents += struct.pack(f"{byte_order}HHIH2x", tag, 3, 1, value)
    (tmp_path / "gray.tif").write_bytes(contents + bytes(4))
    np.testing.assert_array_equal(np.asarray(open_photo(tmp_path / "gray.tif"))[..., 0], expected)


# Orientation 6, followed by an XResolution of type ASCII.
EXIF_WITH_INVALID_ENTRY = b"II*\0" + struct.pack(
    "<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0
)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "expected_size"),
    [(EXIF_WITH_INVALID_ENTRY, (4, 6)), (b"invalid header", (6, 4)), (b"II*\0\xff", (6, 4))],
)
def test_open_photo_decodes_pixels_when_exif_is_malformed(
    tmp_path, image_format, exif, expected_size
):
    buffer = io.BytesIO()
    Image.new("RGB", (6, 4)).save(buffer, image_format, exif=b"Exif\0\0" + exif)
    (tmp_path / "image").write_bytes(buffer.getvalue())
    assert open_photo(tmp_path / "image").size == expected_size
