"""Smaller data sets, cut from class folders under train/ and test/."""

import numpy as np
from PIL import Image


def cifar_subset(source, path, classes, each):
    """The first `classes` classes, with `each` training images apiece and every test image. Returns all class names."""
    names = sorted(folder.name for folder in (source / "train").iterdir() if folder.is_dir())
    if not path.exists():
        arrays = {}
        for split, count in (("train", each), ("test", None)):
            files = [
                (file, name) for name in names[:classes] for file in sorted((source / split / name).iterdir())[:count]
            ]
            arrays[f"x_{split}"] = np.stack([np.asarray(Image.open(file).convert("RGB")) for file, _ in files])
            arrays[f"y_{split}"] = np.array([name for _, name in files])
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)
    return names
