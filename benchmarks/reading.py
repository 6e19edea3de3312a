"""How long it takes to read many photos, and to find a finished stage cached.

    python benchmarks/reading.py PHOTOS OUT [--count 50000]

The photos are random crops of those in PHOTOS, 160 x 120 pixels each. So small a size shows overheads at their worst.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image


def make(source, folder, count):
    files, draw = sorted(source.glob("*/*.jpg")), random.Random(0)
    for start, file in enumerate(files):
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        photo = Image.open(file).convert("RGB").resize((480, 360))
        for number in range(start, count, len(files)):
            left, top = draw.randrange(320), draw.randrange(240)
            photo.crop((left, top, left + 160, top + 120)).save(folder / file.parent.name / f"{number}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=50_000)
    arguments = parser.parse_args()
    if not (arguments.out / "photos").exists():
        make(arguments.photos, arguments.out / "photos", arguments.count)
    (arguments.out / "spec.json").write_text(json.dumps({"data": {"path": "photos"}}))
    shutil.rmtree(arguments.out / ".kdpipe", ignore_errors=True)
    for state in ("from an empty store", "cached"):
        started = time.perf_counter()
        command = [sys.executable, "-m", "kdpipe", "run", "spec.json", "--until", "data"]
        subprocess.run(command, cwd=arguments.out, check=True, capture_output=True)
        print(f"{state}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
