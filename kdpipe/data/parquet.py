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
from kdpipe.data import columns
from kdpipe.data.items import Item
from kdpipe.data.listing import Entry, clean_label, split_named
from kdpipe.device.predict import open_image
from kdpipe.errors import InputError

_reading = threading.Lock()


def read_parquet(entry: Entry, asked: columns.Asked) -> list[Item]:
    file = pyarrow.parquet.ParquetFile(entry.path)
    limits.refuse_over(file.metadata.num_rows, limits.IMAGES, f"rows in {entry.path}")
    schema = file.schema_arrow
    images = [i for i, field in enumerate(schema) if "binary" in str(field.type)]
    plain = file.read([name for i, name in enumerate(schema.names) if i not in images])
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    values = [
        ["<image>"] if i in images else _as_text(plain[name].to_pylist(), features.get(name, {}).get("names"))
        for i, name in enumerate(schema.names)
    ]
    if entry.split == "test" and any(
        columns.usual_role(n) == "label" and not any(v) for n, v in zip(schema.names, values, strict=True)
    ):
        return []  # a test set whose labels are withheld
    roles = columns.assign(schema.names, values, images, asked, entry.path)
    source = (entry.path, schema.names[roles["path"]], object())
    places = [(g, row) for g in range(file.num_row_groups) for row in range(file.metadata.row_group(g).num_rows)]
    items = []
    for index, place in enumerate(places):
        label, split, group = (values[roles[r]][index] if r in roles else "" for r in ("label", "split", "group"))
        if not label or (split and not split_named(split)):
            raise InputError(f"{entry.path}, row {index + 1}: no label, or a split other than train, val and test.")
        opener = partial(_image, source, *place)
        items.append(Item(f"{entry.path}[{index}]", label, split_named(split) or entry.split, group, opener))
    return items


def _as_text(cells: list[Any], names: list[str] | None) -> list[str]:
    if names:
        cells = [names[cell] if cell is not None and cell >= 0 else None for cell in cells]
    return ["" if cell is None else clean_label(str(cell)) for cell in cells]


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
