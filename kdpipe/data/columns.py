"""Decides which columns of a table hold the image, the label, the split and the group."""

import re
from collections.abc import Mapping, Sequence

from kdpipe.data.listing import split_named
from kdpipe.errors import InputError, bullets

Asked = Mapping[str, str | int | None]

_USUAL_NAMES = {
    "label": {"label", "labels", "class", "classname", "labelname", "category", "target"},
    "split": {"split", "set", "subset", "partition", "usage"},
    "group": {"group", "groupid"},
}


def usual_role(name: str) -> str | None:
    plain = re.sub(r"[^a-z]", "", name.lower())
    return next((role for role, names in _USUAL_NAMES.items() if plain in names), None)


def assign(
    names: Sequence[str], values: Sequence[Sequence[str]], images: Sequence[int], asked: Asked, where: str
) -> dict[str, int]:
    """Column numbers by role. `values` samples each column, and `images` are those that could hold the image."""

    def ambiguous(role: str, problem: str) -> InputError:
        heading = f"{where}: {problem}. Set data.columns.{role} to a column's name or number:"
        shown = (
            f"{i + 1}: {name or '(no name)'}, such as {next(iter(values[i]), '')!r}" for i, name in enumerate(names)
        )
        return InputError(bullets(heading, shown))

    roles: dict[str, int] = {}
    for role, wanted in asked.items():
        if wanted is not None:
            matches = [i for i, name in enumerate(names) if wanted == i + 1 or str(wanted).lower() == name.lower()]
            if len(matches) != 1 or matches[0] in roles.values():
                raise ambiguous(role, f"the column {wanted!r} is missing, repeated or used twice")
            roles[role] = matches[0]
    for role in ("path", "split", "group", "label"):
        if role in roles:
            continue
        free = [i for i in range(len(names)) if i not in roles.values() and any(values[i])]
        named = [i for i in free if usual_role(names[i]) == role]
        if role == "path":
            found = [i for i in free if i in images]
        elif role == "split":
            found = named or [i for i in free if len(free) > 1 and all(split_named(v) for v in values[i] if v)]
        else:
            found = named or (free if role == "label" else [])
        if len(found) == 1:
            roles[role] = found[0]
        elif found or role in ("path", "label"):
            raise ambiguous(role, f"it is not clear which column holds the {'image' if role == 'path' else role}")
    return roles
