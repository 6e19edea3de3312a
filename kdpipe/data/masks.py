"""Finds segmentation masks among photos. A name only raises the suspicion: 7.png may as well be another photo."""

import re
from collections import defaultdict
from functools import cache

from kdpipe.data.tree import Tree, stem

_WORDS = r"masks?|gt|ground_?truths?|seg|segm|segmentations?|labels?|annotations?|trimaps?"
_MASK_ENDING = re.compile(rf"[-_. ](?:{_WORDS})(?:[-_ ]?\d+)?\Z")
_MASK_BEGINNING = re.compile(rf"\A(?:{_WORDS})[-_. ]")
_MASK_FOLDER = re.compile(rf"(?:.*[-_ ])?(?:{_WORDS})(?:[-_ ]?(?:class|object))?", re.IGNORECASE)
_LAST_WORD = re.compile(r"[-_. ][a-z]+\Z")
_PHOTO_WORD = re.compile(r"\A(?:image|img|photo)[-_. ]|[-_. ](?:image|img|photo|rgb)\Z")
_LOSSLESS = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm")
_SIGNS = (*_LOSSLESS, "mask", "gt", "truth", "seg", "label", "annotation", "trimap")
"""A path that is a mask's holds one of these."""
_SAMPLE, _SIDE, _LEAST_FLAT_SHARE = 4, 64, 0.85


def take_masks(tree: Tree) -> list[str]:
    """Removes the masks from `tree`, and returns them."""
    masks: set[str] = set()
    for pairs in _suspects(tree):
        # A folder's files are of one make, so a few that agree speak for all.
        verdicts = {_is_mask_of(*pair) for pair in pairs[:: -(-len(pairs) // _SAMPLE)]}
        masks |= {mask for mask, photo in pairs if verdicts == {True} or (any(verdicts) and _is_mask_of(mask, photo))}
    _flatness.cache_clear()
    for folder, paths in list(tree.images.items()) if masks else ():
        tree.images[folder] = [path for path in paths if path not in masks]
        if not tree.images[folder]:
            del tree.images[folder]
    return sorted(masks)


def _suspects(tree: Tree) -> list[list[tuple[str, str]]]:
    """For each folder and way of naming, files that are named after another, each with that other."""
    everything = "\n".join(tree.paths).lower()
    if not any(sign in everything for sign in _SIGNS):
        return []
    stems = {folder: list(map(_bare_name, paths)) for folder, paths in tree.images.items()}
    apart = {folder for folder in stems if any(map(_MASK_FOLDER.fullmatch, folder))}
    elsewhere: dict[str, str] = {}
    for folder in (folder for folder in stems if apart and folder not in apart):
        elsewhere.update(zip(stems[folder], tree.images[folder], strict=True))
    suspects = defaultdict(list)
    for folder, paths in tree.images.items():
        beside = defaultdict(list)
        for name, path in zip(stems[folder], paths, strict=True):
            beside[name].append(path)
        for name, path in zip(stems[folder], paths, strict=True):
            plain = _MASK_BEGINNING.sub("", _MASK_ENDING.sub("", name))
            is_lossless = path.lower().endswith(_LOSSLESS)
            if plain == name and is_lossless and (shorter := _LAST_WORD.sub("", name)) in beside:  # 7_lesion.png
                plain = shorter
            photos = [other for other in beside.get(plain, ()) if other != path]
            if folder in apart and plain in elsewhere:
                suspects[folder, "apart"].append((path, elsewhere[plain]))
            elif photos and (plain != name or is_lossless):
                suspects[folder, f"{plain != name} {path[-3:]}"].append((path, photos[0]))
    return list(suspects.values())


def _bare_name(path: str) -> str:
    """Without the word that a mask's name replaces, as mask_7.png does for img_7.jpg."""
    return _PHOTO_WORD.sub("", stem(path).lower())


def _is_mask_of(mask: str, photo: str) -> bool:
    flat, other = _flatness(mask), _flatness(photo)
    # Drawings and scanned text are flat too, so it must be clearly flatter than its photo.
    return flat >= _LEAST_FLAT_SHARE and 1 - flat < (1 - other) / 2


@cache
def _flatness(path: str) -> float:
    """The share of an image's pixels that equal their neighbour."""
    import numpy as np  # a cached run without suspects need not import these
    from PIL import Image

    from kdpipe.device.predict import open_image

    try:
        with open_image(path) as image:
            rows = np.asarray(image.resize((image.width, _SIDE), Image.Resampling.NEAREST))
    except Exception:  # Pillow's decoders raise many kinds; decoding will report it
        return 0.0
    return float(np.atleast_3d(rows[:, 1:] == rows[:, :-1]).all(2).mean()) if image.width > 1 else 0.0
