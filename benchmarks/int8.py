"""Trains four students briefly under one teacher, and compares each int8 file with its float self.

python benchmarks/int8.py PHOTOS STORE
"""

import argparse
import tempfile
from pathlib import Path

import kdpipe

STUDENTS = (
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "efficientnet_lite0.ra_in1k",
    "resnet18.a1_in1k",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("--students", nargs="+", default=STUDENTS)
    arguments = parser.parse_args()
    print("| student | top-1, float to int8 | MB | ms | recipe |\n| --- | --- | --- | --- | --- |")
    with kdpipe.Session() as session, tempfile.TemporaryDirectory() as out:
        for student in arguments.students:
            spec = {
                "name": student,
                "data": {"path": arguments.photos, "image_size": 160, "augment": True},
                "student": {"model": f"timm:{student}"},
                "distill": {"epochs": 3},
                "baseline": False,
                "export": {"int8": True},
            }
            result = session.run(spec, store=arguments.store, out=out)
            assert result.status == "ok", result.error
            full, small = (result.details["files"][precision] for precision in ("float", "int8"))
            print(
                f"| {student.partition('.')[0]} | {full['top1']:.1%} to {small['top1']:.1%} "
                f"| {full['size_mb']:.1f} to {small['size_mb']:.1f} "
                f"| {full['latency']['p50']:.2f} to {small['latency']['p50']:.2f} "
                f"| {result.details['int8']['recipe']} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
