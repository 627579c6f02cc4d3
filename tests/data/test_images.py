import warnings

import numpy as np
import pytest

import pt2kit
from pt2kit._data.datasets.files import open_dataset
from pt2kit._data.processors.images import read_image

Image = pytest.importorskip("PIL.Image")
GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
INK = np.eye(8, dtype=bool)


def read(folder, image, name="a.png", **options):
    """The pixels, and what was said about them."""
    image.save(folder / name, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        pixels = np.asarray(read_image(str(folder / name)))
    return pixels, " ".join(str(warning.message) for warning in said)


def rgb(grey):
    return np.stack([grey] * 3, -1)


@pytest.mark.parametrize(
    ("values", "name", "remark"),
    [
        (GREY, "a.png", ""),
        (GREY.astype(np.uint16) * 257, "a.png", ""),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "a.tif", ""),
        (GREY.astype(np.uint16), "a.png", "to 255 (white)"),
        (GREY.astype(np.int32) * 257, "a.tif", "to 65535 (white)"),
        (GREY.astype(np.float32) / 255, "a.tif", "to 1 (white)"),
        (GREY.astype(np.float32), "a.tif", "to 255 (white)"),
    ],
)
def test_every_depth_gives_the_same_picture(tmp_path, values, name, remark):
    pixels, said = read(tmp_path, Image.fromarray(values), name)
    assert np.array_equal(pixels, rgb(GREY))
    assert remark in said and bool(remark) == bool(said)


def test_twelve_bits_in_sixteen_are_remarked_on(tmp_path):
    assert "12-bit" in read(tmp_path, Image.fromarray(GREY.astype(np.uint16) * 16))[1]


@pytest.mark.parametrize("odd", [-1.0, 300.0, np.nan])
def test_floats_of_no_usual_range_are_refused(tmp_path, odd):
    with pytest.raises(pt2kit.Error, match="black and white are unknown"):
        read(tmp_path, Image.fromarray(np.array([[0.5, odd]], np.float32)), "a.tif")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "ground"), [(0, "white"), (255, "black")])
def test_ink_shows_on_a_transparent_background(tmp_path, mode, ink, ground):
    if mode == "P":
        image, options = Image.fromarray(INK.astype(np.uint8)), {"transparency": 0}
        image.putpalette([ink] * 6)
    else:
        image, options = Image.new(mode[:-1], (8, 8), (ink,) * len(mode[:-1])), {}
        image.putalpha(Image.fromarray(INK))
    pixels, said = read(tmp_path, image, **options)
    assert np.array_equal(pixels, rgb(np.where(INK, ink, 255 - ink)))
    assert f"on {ground}" in said


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels, _ = read(tmp_path, Image.fromarray(GREY.astype(np.uint16) * 257), exif=exif)
    assert np.array_equal(pixels, rgb(np.rot90(GREY, -1)))


def test_inks_become_colours(tmp_path):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert read(tmp_path, red, "a.jpg")[0][0, 0].tolist() == [255, 0, 0]
    pixels, said = read(tmp_path, red, "a.jpg", icc_profile=b"junk")
    assert pixels[0, 0].tolist() == [255, 0, 0] and "colour profile" in said


def test_a_dataset_names_the_subfolders_that_it_skips(tmp_path):
    for name in ("more", "old.npy", ".git"):
        (tmp_path / name).mkdir()
    np.save(tmp_path / "0.npy", GREY)
    with pytest.warns(UserWarning, match=r"subfolders of .*: 'more', 'old.npy'\."):
        assert len(open_dataset(tmp_path)) == 1
