"""The spec's `data` block."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from kdpipe import limits
from kdpipe.specs.fields import Block, Column, ExistingPath, Size, either

ColumnOrNone = Annotated[Column | Literal[False], either("Give a column's name, its number counting from 1, or false.")]


def _rising(pair: list[float]) -> list[float]:
    if pair[0] >= pair[1]:
        raise ValueError("Give [black, white], the smaller value first.")
    return pair


def _single_label(several: bool) -> bool:
    if several:
        raise ValueError("kdpipe cannot yet learn several labels an image.")
    return several


def _described(classes: object) -> object:
    if isinstance(classes, list) and all(isinstance(name, str) for name in classes):
        _refuse_repeats(classes)
        return {name: [] for name in classes}
    if not isinstance(classes, dict):
        raise ValueError('Give a list of names in quotes, such as ["glass", "paper"], or descriptions by name.')
    return {name: [said] if isinstance(said, str) else said or [] for name, said in classes.items()}


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text.encode(errors="replace").decode()).split())


def _refuse_repeats(names: Iterable[str]) -> None:
    # Single letters may differ by their case alone.
    keys = Counter(name if len(name) == 1 else name.casefold().replace("_", " ") for name in map(_plain, names))
    if repeated := [key for key, count in keys.items() if count > 1]:
        raise ValueError(f'"{repeated[0]}" is given twice. Letter case and spacing make no class.')


def _classes(described: dict[str, list[str]]) -> dict[str, list[str]]:
    _refuse_repeats(described)
    if not 2 <= len(described) <= limits.CLASSES:
        raise ValueError(f"A classifier needs at least two classes, and can have {limits.CLASSES:,}.")
    texts = [text for name, said in described.items() for text in (name, *said)]
    if not all(0 < len(_plain(text)) <= limits.CLASS_TEXT for text in texts):
        raise ValueError(f"Each name and description needs 1 to {limits.CLASS_TEXT:,} characters.")
    return {_plain(name): [_plain(text) for text in said] for name, said in described.items()}


Classes = Annotated[
    dict[str, list[str]],
    BeforeValidator(_described, json_schema_input_type=list[str] | dict[str, str | list[str]]),
    AfterValidator(_classes),
]


class Augment(Block):
    """Which changes leave a label true. Crops and flips that are left out are decided on validation images."""

    crop: bool | None = None
    """Random crops; for tiny images, shifts of a few pixels."""
    flips: (
        Annotated[
            bool | Literal["horizontal", "vertical", "both"],
            either('Give true, false, "horizontal", "vertical" or "both".'),
        ]
        | None
    ) = None
    """Mirror images. true means horizontal."""
    colour: bool = False
    """Changes of brightness, contrast and saturation, by up to a fifth."""


class Columns(Block):
    """Which columns of a label list or Parquet file hold what, by name or by number from 1."""

    path: Column | None = None
    """The image."""
    label: Column | None = None
    """Its class."""
    split: ColumnOrNone | None = None
    """train, val or test. false uses no column."""
    group: ColumnOrNone | None = None
    """Images with the same value, such as one patient's, stay in one split. false uses no column."""


class Data(Block):
    """The images."""

    path: ExistingPath | None = None
    """Class folders, a label list, Parquet files, IDX files, CIFAR batches or an .npz file."""
    val: ExistingPath | None = None
    """Validation images that lie elsewhere."""
    test: ExistingPath | None = None
    """Test images that lie elsewhere."""
    unlabeled: ExistingPath | None = None
    """A folder of images or video clips for the teacher to label."""
    classes: Classes | None = None
    """The classes' names, or descriptions by name. With them, few images need a label, or none."""
    image_size: Size | None = None
    """The student's input size."""
    fit: Literal["stretch", "crop"] = "stretch"
    """stretch shows the whole frame; crop covers the input and keeps the centre."""
    augment: Annotated[
        Augment,
        BeforeValidator(
            lambda value: {"crop": value, "flips": value} if isinstance(value, bool) else value,
            json_schema_input_type=Augment | bool,
        ),
    ] = Augment()
    """Which changes leave a label true; true or false sets crops and flips together."""
    val_fraction: Annotated[float, Field(gt=0, le=0.45)] = 0.1
    """The share of the training images cut for validation, if the data has no such split."""
    test_fraction: Annotated[float, Field(gt=0, le=0.45)] = 0.1
    """The share of the training images cut for testing, if the data has no such split."""
    columns: Columns = Columns()
    """Which columns of a label list hold what, where that is ambiguous."""
    class_folders: Literal["top", "leaf"] | None = None
    """Which level of nested folders names the class, where that is ambiguous."""
    labels_from: Literal["folders", "file_names", "list"] | None = None
    """What gives the labels, where a folder offers several things that could."""
    splits: dict[str, Literal["train", "val", "test", "unlabeled", "ignore"]] = {}
    """What folders, files or cells with unusual names stand for, such as {"holdout": "test"}."""
    multi_label: Annotated[bool, AfterValidator(_single_label)] | None = None
    """false reads a cell such as "salt, coarse" as the name of one class."""
    pixel_range: Annotated[list[float], Field(min_length=2, max_length=2), AfterValidator(_rising)] | None = None
    """For images of more than 8 bits: the values that stand for black and for white."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, rather than stop."""
