"""Says in words what a data stage found."""

from kdpipe.data.listing import is_usual
from kdpipe.errors import some
from kdpipe.facts.data import DataFacts


def left_out(reason: str, names: list[str]) -> str:
    return f"Left out {reason} ({len(names)}): {some(names, 3)}."


def unlabeled(names: list[str]) -> str:
    return f"{len(names)} images have no label, so only a teacher can teach with them: {some(names, 3)}."


def problems(facts: DataFacts) -> list[str]:
    notes = list(facts.remarks)
    if turned := facts.turned:
        notes.append(
            f"{turned} images are mirrored or turned copies of each other. No two of them lie in different splits."
        )
    if (pixel_range := facts.pixel_range) and not is_usual(pixel_range):
        notes.append(
            "The images have more than 8 bits. In all of them, {:g} is black and {:g} is white.".format(*pixel_range)
        )
    if unreadable := facts.unreadable:
        notes.append(f"Skipped {len(unreadable)} unreadable images: {some(unreadable, 3)}.")
    if leaks := facts.leaks:
        notes.append(f"Left out {len(leaks)} copies of validation or test images: {some(leaks, 3)}.")
    if conflicts := facts.conflicts:
        shown = some((" = ".join(names) for names in conflicts), 3)
        notes.append(f"Identical images have conflicting labels ({len(conflicts)} in all): {shown}.")
    if crowded := facts.look_alike_classes:
        notes.append(
            f"Most images look alike in: {some(crowded)}. Only close copies were kept in one split; if they are frames "
            "of one video or one object, the scores are too high. A group column keeps such images together."
        )
    total = sum(facts.images.values())
    if (
        len(facts.cut) == 2
        and not facts.guessed
        and total >= 10 * len(facts.classes)
        and facts.images["train"] < total / 2
    ):
        notes.append(
            f"Only {facts.images['train']} of {total} images are left for training, because look-alikes and groups "
            "stay together. To split them otherwise, give split folders or a split column."
        )
    if groups := facts.shared_groups:
        notes.append(f"These groups lie in more than one of the data's own splits: {some(groups)}.")
    for split in ("val", "test"):
        missing = [name for name, count in zip(facts.classes, facts.counts[split], strict=True) if not count]
        if missing and facts.images[split] and split not in facts.guessed:
            notes.append(f"The {split} split lacks {len(missing)} classes: {some(missing, 5)}.")
    return notes
