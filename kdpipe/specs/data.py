"""The spec's `data` block."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kdpipe.specs.fields import Block, Column, ExistingPath, Size, either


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
    split: Column | None = None
    """train, val or test."""
    group: Column | None = None
    """Images with the same value, such as one patient's, stay in one split."""


class Data(Block):
    """The labelled images."""

    path: ExistingPath | None = None
    """Class folders, a label list, Parquet files, IDX files, CIFAR batches or an .npz file."""
    val: ExistingPath | None = None
    """Validation images that lie elsewhere."""
    test: ExistingPath | None = None
    """Test images that lie elsewhere."""
    unlabeled: ExistingPath | None = None
    """A folder of extra images for the teacher to label."""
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
    skip_unreadable: bool = False
    """Leave out images that cannot be read, rather than stop."""
