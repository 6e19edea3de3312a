"""Image sets in Parquet, as Hugging Face's datasets library writes them."""

import io
import json
import threading
from functools import lru_cache, partial
from typing import Any

import pyarrow
import pyarrow.parquet
from PIL import Image

from kdpipe import limits
from kdpipe.data.columns import Column, Roles
from kdpipe.data.items import Item
from kdpipe.data.listing import UNLABELED, Entry
from kdpipe.data.tables import as_text
from kdpipe.device.predict import open_image
from kdpipe.errors import some
from kdpipe.specs.data import Data

_reading = threading.Lock()


def read_parquet(entry: Entry, data: Data, notes: list[str]) -> list[Item]:
    """A row's split is its column's, or else the file's."""
    file = pyarrow.parquet.ParquetFile(entry.path)
    count, schema = file.metadata.num_rows, file.schema_arrow
    limits.refuse_over(count, limits.IMAGES, f"rows in {entry.path}")
    if not count:
        return []
    packed = [field.name for field in schema if "binary" in str(field.type)]
    plain = file.read([name for name in schema.names if name not in packed])
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    columns = [
        Column(number, name, ["<image>"] * count if name in packed else _cells(plain[name], features.get(name)))
        for number, name in enumerate(schema.names, 1)
    ]
    images = [column for column in columns if column.name in packed]
    roles = Roles(columns, images, data, entry.path, is_test=entry.split in ("test", UNLABELED))
    labels = roles.stated_labels()
    # A label column that is all -1 or null must not give way to some other column.
    if labels is None and any(not column.values for column in columns) and entry.split in ("test", UNLABELED):
        labels = [""] * count
    labels = roles.only_labels() if labels is None else labels
    if roles.ignored:
        notes.append(f"These columns of the Parquet files are ignored: {some(map(str, roles.ignored), 20)}.")
    source = (entry.path, roles.path.name, object())
    places = [(g, row) for g in range(file.num_row_groups) for row in range(file.metadata.row_group(g).num_rows)]
    rows = enumerate(zip(labels, roles.splits(), roles.groups(), places, strict=True))
    return [
        Item(f"{entry.path}[{index}]", label, split or entry.split, group, partial(_image, source, *place))
        for index, (label, split, group, place) in rows
    ]


def _cells(column: Any, feature: object) -> list[str]:
    """Hugging Face stores a class as its number, and a hidden one as -1."""
    feature = feature.get("feature", feature) if isinstance(feature, dict) else None
    names = feature.get("names") if isinstance(feature, dict) else None

    def named(cell: Any) -> object:
        if isinstance(cell, list):
            return list(map(named, cell))
        if cell is None or cell != cell or (cell == -1 and not is_signed):  # NaN is not itself
            return None
        return cell if not names else names[int(cell)] if int(cell) >= 0 else None

    cells = column.to_pylist()
    is_signed = 1 in cells and all(cell in (-1, 1) for cell in cells)
    return [as_text(named(cell)) for cell in cells]


@lru_cache(maxsize=2)
def _row_group(source: tuple[str, str, object], group: int) -> Any:
    """The object in `source` keeps a later reading of the same path from meeting this one's rows."""
    return pyarrow.parquet.ParquetFile(source[0]).read_row_group(group, [source[1]])[source[1]]


def _image(source: tuple[str, str, object], group: int, row: int) -> Image.Image:
    with _reading:
        cell = _row_group(source, group)[row].as_py()
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise ValueError("the row holds no image")
    return open_image(io.BytesIO(content))
