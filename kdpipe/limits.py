"""The sizes past which input is refused. docs/guarantees.md lists them."""

from kdpipe.errors import InputError

SPEC_BYTES = 1_000_000
SPEC_DEPTH = 16
SWEEP_CELLS = 1_000
TEACHERS = 16
PROCESSES = 256
CLASSES = 10_000
CLASS_TEXT = 1_000
PICKS = 2_000
IMAGES = 2_000_000
FOLDER_DEPTH = 32
IMAGE_SIDE = 2_048
LIST_BYTES = 500_000_000
ARRAY_BYTES = 8_000_000_000
IMAGE_FILE_BYTES = 1_000_000_000


def refuse_over(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise InputError(f"Too many {what}: the limit is {limit:,}.")
