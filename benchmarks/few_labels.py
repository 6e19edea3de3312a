"""Keeps ten labels a class, and gives the other training photos as data.unlabeled. A tenth is for testing.

python benchmarks/few_labels.py PHOTOS OUT [--set KEY=VALUE]...
"""

import argparse
import json
import random
import shutil
from pathlib import Path

from measure import measure

LABELS = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders")
    parser.add_argument("out", type=Path)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    for folder in sorted(path for path in arguments.photos.iterdir() if path.is_dir()):
        files = sorted(folder.iterdir())
        random.Random(0).shuffle(files)
        for number, file in enumerate(files):
            split = "train" if number < LABELS else "test" if number < LABELS + len(files) // 10 else None
            target = arguments.out / (f"photos/{split}/{folder.name}" if split else "unlabeled")
            target.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(
                file, target / f"{random.Random(f'{folder.name}/{file.name}').getrandbits(64)}{file.suffix}"
            )
    (spec := arguments.out / "few.json").write_text(json.dumps({"data": {"path": "photos", "unlabeled": "unlabeled"}}))
    measure(spec, arguments.set, arguments.out)


if __name__ == "__main__":
    main()
