"""Classifies images with the ONNX file beside this script. Needs only onnxruntime, NumPy and Pillow.

    python predict.py IMAGE_OR_FOLDER...      path, label and probability, tab-separated
    python predict.py --check                 compare this machine's outputs with the reference
    python predict.py --benchmark FILE.json   time the models here, for kdpipe to read

From Python:

    from predict import Classifier
    label, probability = Classifier().classify(frame)   # a path, a Pillow image or an RGB array
"""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import os
import platform
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported

HERE = Path(__file__).resolve().parent
MAX_PIXELS = 250_000_000
# Pillow warns above its limit and refuses at twice that. Its default would refuse 200-megapixel phones.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # it remarks on every malformed EXIF tag
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

try:
    import pillow_heif

    pillow_heif.register_heif_opener()
except ImportError:
    pass


def open_image(source: str | Path | IO[bytes]) -> Image.Image:
    """Opens an image and reads its header only."""
    Image.init()
    try:
        image = Image.open(source, formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        if "HEIF" not in Image.OPEN and _is_heic(source):
            raise ValueError('HEIC needs the "heic" extra of kdpipe: pip install pillow-heif') from None
        raise ValueError("not an image in a known format") from None
    return image


def _is_heic(source: str | Path | IO[bytes]) -> bool:
    with Path(source).open("rb") if isinstance(source, (str, Path)) else source as file:
        file.seek(4)
        return file.read(8) in (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")


def upright(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF by itself
    turn = _TURNS.get(orientation(image))
    return image if turn is None else image.transpose(turn)


def orientation(image: Image.Image) -> int:
    """EXIF's, from 1 to 8. A viewer shows a picture whose tags are malformed, and so does this."""
    try:
        return int(image.getexif().get(0x0112, 1))
    except Exception:  # Pillow's parser raises many kinds
        return 1


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits a channel. For a colour file, that shows only until it is loaded."""
    return image.mode[0] in "IF" or any(_DEEP_COLOUR.match(_raw_mode(tile)) for tile in getattr(image, "tile", ()))


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def deep_values(image: Any) -> Any:
    """The values of a picture that `is_deep`, upright."""
    if image.mode[0] in "IF":
        return np.asarray(upright(image))
    # Pillow keeps only the high byte of a 16-bit colour. Read in the other byte order, the file gives the low one.
    image.fp.seek(0)
    other: Any = Image.open(io.BytesIO(image.fp.read()))
    for number, tile in enumerate(other.tile):
        mode = _raw_mode(tile)[:-1] + ("L" if _raw_mode(tile).endswith("B") else "B")
        other.tile[number] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
    high, low = (np.asarray(upright(each), np.uint16)[..., :3] for each in (image, other))
    return high << 8 | low


def scaled(values: Any, pixel_range: Sequence[float] | None) -> Image.Image:
    """Deep values as an 8-bit picture. `pixel_range` gives black and white; without it, their type does."""
    floats = np.nan_to_num(np.asarray(values, np.float32), nan=pixel_range[0] if pixel_range else 0)
    black, white = pixel_range or (0, 65535 if values.dtype.kind != "f" else 1 if floats.max() <= 1 else 255)
    return Image.fromarray(((floats.clip(black, white) - black) / ((white - black) / 255)).round().astype(np.uint8))


def as_shown(image: Image.Image, pixel_range: Sequence[float] | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with transparency laid on white."""
    whole_range = not pixel_range or tuple(pixel_range) == (0, 65535)  # which is how Pillow reads deep colour
    if image.mode[0] in "IF" or (not whole_range and is_deep(image)):
        image = scaled(deep_values(image), pixel_range)
    else:
        image = upright(image)
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def prepare(image: Image.Image, height: int, width: int, channels: int, fit: str) -> Any:
    """A picture from `as_shown` as a model's input: uint8, [height, width, channels]."""
    if channels == 1:
        image = image.convert("L")
    if fit == "crop":
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    else:
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels)


def open_session(model: str | Path | bytes, threads: int = 0) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    content = model if isinstance(model, bytes) else Path(model).read_bytes()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class Classifier:
    """An exported model with its labels and preprocessing. `threads=0` uses every core."""

    def __init__(self, model: str | Path | bytes = HERE / "student.onnx", threads: int = 0) -> None:
        self.session = open_session(model, threads)
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        self.labels: list[str] = json.loads(self.metadata["labels"])
        self.pixel_range: list[float] | None = json.loads(self.metadata.get("pixel_range", "null"))
        (entry,) = self.session.get_inputs()
        self.planar = entry.type != "tensor(uint8)"
        batch, *sides = entry.shape
        self.batch: int | None = batch if isinstance(batch, int) else None
        self.height, self.width, self.channels = sides[1:] + sides[:1] if self.planar else sides

    def prepare(self, image: Any) -> Any:
        if isinstance(image, np.ndarray):
            image = self._from_frame(image)
        if isinstance(image, Image.Image):
            # Cameras pad RGB with a fourth channel of zeros, which is no transparency.
            if image.mode == "RGBA" and not image.format and not image.getchannel("A").getbbox():
                image = image.convert("RGB")
            shown = as_shown(image, self.pixel_range)
        elif isinstance(image, (str, os.PathLike)) or hasattr(image, "read"):
            with open_image(image) as opened:
                shown = as_shown(opened, self.pixel_range)
        elif image is None:
            raise ValueError("the frame is None: the camera or the file gave no picture")
        else:
            raise ValueError(f"give a path, a Pillow image or an array, not {type(image).__name__}")
        return prepare(shown, self.height, self.width, self.channels, self.metadata["fit"])

    def _from_frame(self, frame: Any) -> Image.Image:
        if not frame.size or not (frame.ndim == 2 or frame.shape[2:] in ((1,), (2,), (3,), (4,))):
            raise ValueError(f"a frame must be [height, width] or [height, width, channels], not {list(frame.shape)}")
        frame = frame[..., 0] if frame.shape[2:] == (1,) else frame
        if frame.dtype == np.uint8:
            return Image.fromarray(frame)
        if not self.pixel_range:
            raise ValueError(f"a frame must be uint8, not {frame.dtype}")
        return scaled(frame[..., :3] if frame.ndim == 3 else frame, self.pixel_range)

    def feed(self, frames: Any) -> dict[str, Any]:
        """Prepared frames as the session's input, repeated to fill a fixed batch."""
        if self.batch:
            frames = np.resize(frames, (self.batch, *frames.shape[1:]))
        if self.planar:
            frames = frames.transpose(0, 3, 1, 2).astype(np.float32)
        return {"image": np.ascontiguousarray(frames)}

    def run(self, frames: Any, output: str = "probabilities") -> Any:
        """`logits` or `probabilities` for any number of prepared frames."""
        step = self.batch or len(frames)
        parts = [self.session.run([output], self.feed(frames[i : i + step]))[0] for i in range(0, len(frames), step)]
        return np.concatenate(parts)[: len(frames)]

    def classify(self, image: Any) -> tuple[str, float]:
        probabilities = self.run(self.prepare(image)[None])[0]
        return self.labels[int(probabilities.argmax())], float(probabilities.max())

    def synthetic_frames(self, count: int = 4) -> Any:
        """Integer ramps, the same on every machine."""
        n, y, x, c = np.ogrid[1 : count + 1, : self.height, : self.width, : self.channels]
        return (np.abs((n * x + (5 - n) * y + 70 * n * c) % 510 - 255)).astype(np.uint8)

    def latency(self, seconds: float = 4.0) -> dict[str, float]:
        feed = self.feed(self.synthetic_frames(1))
        return time_calls(lambda: self.session.run(None, feed), seconds)


def time_calls(call: Callable[[], object], seconds: float = 4.0) -> dict[str, float]:
    """Milliseconds for one call: the median of the quietest short round, and the 95th percentile of all rounds."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 4 or (time.perf_counter() < end and len(rounds) < 150):
        times: list[float] = []
        while len(times) < 3 or (sum(times) < 50 and len(times) < 20):
            start = time.perf_counter()
            call()
            times.append(1000 * (time.perf_counter() - start))
        rounds.append(times)
    del rounds[0]  # the warm-up
    return {"p50": min(float(np.median(t)) for t in rounds), "p95": float(np.percentile(np.concatenate(rounds), 95))}


def hardware() -> str:
    """The board or processor's name."""
    board, cpu = Path("/proc/device-tree/model"), Path("/proc/cpuinfo")
    if board.exists():
        names = [board.read_text().strip("\0\n")]
    elif cpu.exists():
        names = [line.split(":")[1].strip() for line in cpu.read_text().splitlines() if line.startswith("model name")]
    else:
        names = [platform.processor()]
    return " ".join([*names[:1], f"({platform.system()} {platform.machine()})"])


def benchmark(models: list[Path], seconds: float = 4.0) -> dict[str, Any]:
    """Times each model on one thread. Figures are filed by architecture, so they outlive retraining."""
    import onnxruntime

    timings = {}
    for path in models:
        model = Classifier(path, threads=1)
        timings[model.metadata["architecture"]] = model.latency(seconds)
    return {"hardware": hardware(), "onnxruntime": onnxruntime.__version__, "latency_ms": timings}


def check(folder: Path = HERE) -> list[str]:
    """What is wrong with the models in a bundle on this machine; empty if nothing is."""
    problems = []
    for name, reference in json.loads((folder / "reference.json").read_bytes()).items():
        path = folder / name
        if not path.exists() and name != "student.onnx":
            continue
        if hashlib.sha256(path.read_bytes()).hexdigest() != reference["sha256"]:
            problems.append(f"{name} is not the file that was exported: copy it again")
            continue
        model = Classifier(path)
        expected = np.array(reference["logits"])
        error = np.abs(model.run(model.synthetic_frames(), "logits") - expected).max()
        if not error <= reference["tolerance"]:
            problems.append(f"{name}: logits are off by {error:.3g}, and {reference['tolerance']:.3g} is allowed")
    return problems


def find_images(paths: list[Path]) -> list[Path]:
    suffixes = {suffix for suffix, name in Image.registered_extensions().items() if name in (*FORMATS, "MPO")}
    found = []
    for path in paths:
        inside = sorted(path.rglob("*")) if path.is_dir() else []
        visible = [file for file in inside if not any(part[0] == "." for part in file.relative_to(path).parts)]
        found += [file for file in visible if file.suffix.lower() in suffixes and file.is_file()] or [path]
    return found


def print_predictions(model: Classifier, paths: list[Path]) -> int:
    """Prints a line an image, and returns how many could not be read."""
    failures = 0
    for path in find_images(paths):
        name = os.fsencode(path).decode(errors="replace").translate({9: "\\t", 10: "\\n"})
        try:
            label, probability = model.classify(path)
        except Exception as error:  # Pillow's decoders raise many kinds
            print(f"{name}: {'no images in this folder' if path.is_dir() else error}", file=sys.stderr)
            failures += 1
        else:
            print(f"{name}\t{label}\t{probability:.4f}")
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="*", type=Path)
    parser.add_argument("--model", type=Path, default=HERE / "student.onnx")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--benchmark", type=Path, metavar="FILE.json")
    arguments = parser.parse_args()
    if arguments.check:
        problems = check()
        print("\n".join(problems) or "ok")
        return int(bool(problems))
    if arguments.benchmark:
        if arguments.benchmark.exists() and b'"latency_ms"' not in arguments.benchmark.read_bytes():
            parser.error(f"{arguments.benchmark} exists and is not a benchmark: choose another name")
        text = json.dumps(benchmark(sorted(HERE.glob("*.onnx"))), indent=1)
        arguments.benchmark.write_text(text)
        print(text)
        return 0
    if not arguments.images:
        parser.error("give an image or a folder")
    return int(print_predictions(Classifier(arguments.model), arguments.images) > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as failure:
        sys.exit(str(failure))
