"""One way to open every image, whether it is a file of its own or packed in an array or table."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from kdpipe import limits
from kdpipe.data.listing import Entry
from kdpipe.device.predict import open_image
from kdpipe.errors import KdpipeError
from kdpipe.job import Array


@dataclass(frozen=True, slots=True)
class Item:
    name: str
    label: str
    split: str
    group: str
    open: Callable[[], Image.Image]
    """Gives the image with only its header read."""
    load: Callable[[], Image.Image] | None = None
    """As `open`, and makes sure that the content is the one in the stage's key."""
    values: Callable[[], Array] | None = None
    """For an image in an array of more than 8 bits. `open` then gives only its size and mode."""
    digest: str = ""
    """For an image that is a file of its own."""


def file_item(entry: Entry, digest: str) -> Item:
    def path() -> Path:
        file = Path(entry.path)
        if not file.is_file():
            raise ValueError("no such file")
        if file.stat().st_size > limits.IMAGE_FILE_BYTES:
            raise ValueError(f"over the limit of {limits.IMAGE_FILE_BYTES:,} bytes")
        return file

    def load() -> Image.Image:
        content = path().read_bytes()
        if hashlib.sha256(content).hexdigest() != digest:
            raise KdpipeError(f"{entry.path} changed during the run.")
        return open_image(io.BytesIO(content))

    return Item(entry.path, entry.label, entry.split, entry.group, lambda: open_image(path()), load, digest=digest)
