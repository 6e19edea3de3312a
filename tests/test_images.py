"""Images must look as a viewer shows them, to kdpipe and to the device alike."""

import io
import subprocess
import sys

import numpy as np
import pytest
from helpers import picture
from PIL import Image

from kdpipe.data.listing import SUFFIXES
from kdpipe.device import predict

UPRIGHT = picture("red", 0, 48).crop((0, 0, 48, 32))
GREY = UPRIGHT.convert("L")


def shown(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return np.asarray(predict.as_shown(predict.open_image(content))).astype(int)


def gap(pixels, image):
    return np.abs(pixels - np.asarray(image.convert("RGB"))).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_rotation(kind, orientation, angle):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert gap(shown(UPRIGHT.rotate(angle, expand=True), kind, exif=exif), UPRIGHT) < 8


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(kind):
    assert gap(shown(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), kind), GREY) == 0


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("P", "GIF"), ("RGB", "BMP"), ("RGB", "HEIF")])
def test_modes_and_formats(mode, kind):
    assert gap(shown(UPRIGHT.quantize() if mode == "P" else UPRIGHT.convert(mode), kind, quality=98), UPRIGHT) < 6


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_hidden_colours_stay_hidden(mode, options):
    assert (shown(Image.new(mode, (4, 4), 0), "PNG", **options) == 255).all()


def test_crop_keeps_the_centre_and_stretch_the_whole_frame():
    wide = Image.new("RGB", (90, 30), "black")
    wide.paste("white", (25, 0, 65, 30))
    assert predict.prepare(wide, 10, 10, 1, "crop").min() == 255
    assert predict.prepare(wide, 10, 10, 1, "stretch")[:, [0, 5, 9], 0].tolist() == [[0, 255, 0]] * 10


def test_the_device_finds_every_kind_of_file_that_training_does(tmp_path):
    for suffix in SUFFIXES:
        (tmp_path / f"a{suffix}").touch()
    assert {path.suffix for path in predict.find_images([tmp_path])} == SUFFIXES


def test_a_200_megapixel_photo_opens_without_a_warning(tmp_path):
    Image.new("1", (16_320, 12_240)).save(tmp_path / "a.png")
    code = "from kdpipe.device import predict; print(predict.open_image('a.png').size)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(16320, 12240)\n", "")


def test_heic_without_its_extra_names_it(tmp_path):
    UPRIGHT.save(tmp_path / "a.heic")
    code = (
        "import sys; sys.modules['pillow_heif'] = None; from kdpipe.device import predict; predict.open_image('a.heic')"
    )
    error = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stderr
    assert 'the "heic" extra' in error
