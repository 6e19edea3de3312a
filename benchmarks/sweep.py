"""A sweep of six students against the sum of its stages, and the time to plan 500 cells.

python benchmarks/sweep.py PHOTOS OUT
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from measure import watched

STUDENTS = ["mobilenetv3_small_100.lamb_in1k", "mobilenetv4_conv_small.e2400_r224_in1k", "efficientnet_lite0.ra_in1k"]


def command(name, spec, path):
    path.write_text(json.dumps(spec))
    output, seconds, _ = watched([sys.executable, "-m", "kdpipe", name, path, "--json"])
    result = json.loads(output)
    assert result["status"] == "ok", [run["error"] for run in result.get("runs", [result])]
    return result, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    spec = {"effort": "fast", "data": {"path": str(arguments.photos.absolute()), "augment": True}, "baseline": False}
    spec |= {"distill": {"epochs": 1, "views": 2}, "export": {"int8": False}}
    sweep = {"student.model": [f"timm:{name}" for name in STUDENTS], "data.image_size": [96, 128]}
    result, seconds = command("run", spec | {"sweep": sweep}, arguments.out / "students.json")
    built = [stage for run in result["runs"] for stage in run["stages"] if stage["state"] == "ran"]
    total = sum(stage["seconds"] for stage in built)
    print("built:", dict(Counter(stage["name"] for stage in built)))
    print(f"the sweep took {seconds:.0f} s, and its stages {total:.0f} s: {seconds / total:.3f}x")
    spec |= {"student": {"model": f"timm:{STUDENTS[0]}"}, "data": spec["data"] | {"image_size": 96}}
    sweep = {
        "distill.temperature": list(range(1, 11)),
        "distill.alpha": [n / 10 for n in range(10)],
        "seed": [0, 1, 2, 3, 4],
    }
    result, seconds = command("plan", spec | {"sweep": sweep}, arguments.out / "many.json")
    print(f"planning {len(result['runs'])} cells took {seconds:.2f} s")


if __name__ == "__main__":
    main()
