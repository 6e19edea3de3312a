"""Images must look as a viewer shows them, to kdpipe and to the device alike."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from helpers import built, picture, write_spec
from PIL import Image

from kdpipe.data import depth
from kdpipe.data.images import Images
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


@pytest.mark.parametrize(
    "damage", [lambda tags: tags[:20], lambda tags: tags.replace(b"\x01\x0f\0\2", b"\x01\x1a\0\2")]
)
def test_a_malformed_exif_tag_leaves_the_picture_readable(damage):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 3, "maker"
    pixels = shown(UPRIGHT.rotate(180), "JPEG", exif=damage(exif.tobytes()))
    assert gap(pixels, UPRIGHT if len(damage(exif.tobytes())) > 20 else UPRIGHT.rotate(180)) < 8


def deep_colour_png(values):
    """Pillow cannot write one."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


DEEP = {
    "12-bit.png": lambda grey: (16 * grey).astype(np.uint16),
    "thermal.tif": lambda grey: (29_000 + 2 * grey).astype(np.uint16),
    "signed.tif": lambda grey: (8 * grey - 1000).astype(np.int32),
    "just-over-1.tif": lambda grey: (grey / 170).astype(np.float32),
    "colour.png": lambda grey: np.stack([4 * grey] * 3, 2).astype(np.uint16),
    "arrays.npz": lambda grey: (16 * grey).astype(np.uint16),
}


def deep_photos(folder, name):
    """The classes differ by brightness alone, which a scale for each image would erase."""
    greys = [np.asarray(picture("red", seed).convert("L")) * (0.4 + 0.7 * (seed % 2)) for seed in range(60)]
    frames = [DEEP[name](grey) for grey in greys]
    if name == "thermal.tif":
        frames[0][0, 0] = 65535
    for number, frame in enumerate(frames):
        (path := folder / ("dark", "light")[number % 2] / f"{number}{name}").parent.mkdir(parents=True, exist_ok=True)
        if name == "colour.png":
            path.write_bytes(deep_colour_png(frame))
        elif name != "arrays.npz":
            Image.fromarray(frame).save(path)
    if name == "arrays.npz":
        np.savez(folder / name, x_train=frames, y_train=np.arange(60) % 2)
    return frames


@pytest.mark.parametrize("name", DEEP)
def test_deep_images_get_full_contrast_on_one_scale(session, tmp_path, name):
    deep_photos(tmp_path / "photos", name)
    train = Images(built(tmp_path, session.run(write_spec(tmp_path), until="data"), "data"), "train")
    dark, light = (train.pixels(train.labels == label) for label in (0, 1))
    assert len(np.unique(train.pixels())) > 150
    assert light.mean() > 2.3 * dark.mean()


def test_the_scale_goes_to_the_device(session, tmp_path):
    frames = deep_photos(tmp_path / "photos", "thermal.tif")
    result = session.run(write_spec(tmp_path, distill={"method": "labels", "epochs": 8}, baseline=False))
    model = predict.Classifier(result.model)
    assert [model.classify(frame)[0] for frame in frames[:6]] == ["dark", "light"] * 3
    assert model.classify(tmp_path / "photos/light/1thermal.tif") == model.classify(frames[1])


def test_camera_frames(finished):
    model, frame = predict.Classifier(finished / "runs/spec/bundle/student.onnx"), np.asarray(picture("green", 99))
    assert model.classify(np.dstack([frame, np.zeros_like(frame[..., 0])])) == model.classify(frame)
    with pytest.raises(ValueError, match="the camera or the file gave no picture"):
        model.classify(None)


@pytest.mark.parametrize(("filler", "kind"), [(0, "u2"), (65535, "u2"), (-9999, "f4"), (-3.4e38, "f4")])
def test_a_filled_border_does_not_squeeze_the_scale(filler, kind):
    values = np.linspace(7000, 7300, 1600).reshape(40, 40).astype(kind)
    values[:, :5] = filler
    assert depth.pixel_range([values]) == [6992, 7312]
