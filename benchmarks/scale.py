"""Time and memory at 5,000 and at 50,000 photos, made by copying with small changes. Small models keep it short.

python benchmarks/scale.py PHOTOS OUT
"""

import argparse
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import watched
from PIL import Image

SMALL = {"model": "timm:mobilenetv3_small_100.lamb_in1k"}
SPEC = {"teacher": SMALL | {"image_size": 64}, "student": SMALL, "export": {"int8": False}, "baseline": False}


def copy_with_changes(path, number, root):
    chance, image = random.Random(number), Image.open(path).convert("RGB")
    box = [side * chance.uniform(*span) for span in ((0, 0.15), (0.85, 1)) for side in image.size]
    (folder := root / path.parent.name).mkdir(parents=True, exist_ok=True)
    image.resize((224, 224), Image.Resampling.BILINEAR, box).save(folder / f"{number}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    photos = sorted(arguments.photos.rglob("*.jpg"))
    for count in (5_000, 50_000):
        folder = arguments.out / str(count)
        if not (folder / "photos").exists():
            with ThreadPoolExecutor(2) as pool:
                sources = random.Random(0).choices(photos, k=count)
                list(pool.map(copy_with_changes, sources, range(count), [folder / "photos"] * count))
        data = {"path": "photos", "image_size": 64, "augment": True}
        distill = {"epochs": 1, "views": 1, "batch_size": 64}
        (folder / "spec.json").write_text(json.dumps(SPEC | {"data": data, "distill": distill}))
        output, seconds, memory = watched([sys.executable, "-m", "kdpipe", "run", folder / "spec.json", "--json"])
        result = json.loads(output)
        stages = ", ".join(f"{stage['name']} {stage['seconds']:.0f}" for stage in result["stages"])
        print(
            f"{count}: {result['status']} in {seconds:.0f} s ({stages}), {memory:.2f} GB; {result['images']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
