"""Runs the papers' experiments, and prints the published figure beside ours. docs/results.md says what data/ must hold.

python examples/papers/run.py [NAME...] [--set KEY=VALUE]...
"""

import argparse
import json
import shutil
from pathlib import Path

import kdpipe
from kdpipe.specs.load import parse_override

HERE = Path(__file__).parent
PUBLISHED = {
    "hinton": "teacher 99.33, alone 98.54, distilled 99.26",
    "data-free-lenet": "98.20",
    "dafl-lenet": "98.20",
    "data-free-mlp": "97.91",
    "data-free-cifar": "92.22, ResNet-34 to ResNet-18",
    "fsp-small-25": "alone 87.91, FitNet 88.57, FSP 88.70",
    "fsp-small-62": "alone 87.91, FitNet 88.57, FSP 88.70",
    "fsp-fast": "teacher 91.75, FSP 92.14",
    "fsp-fast-plain": "90.64",
    "fsp-transfer": "alone 47.73, FitNet 70.19, FSP 74.26, teacher 77.72, on birds",
}
ON_A_GPU = {
    "gpu-data-free-cifar": "92.22, ResNet-34 to ResNet-18",
    "gpu-cifar100-resnet56-20": "",
    "gpu-cifar100-resnet32x4-8x4": "teacher 79.42, alone 72.50, distilled 73.33",
}


def provide_teacher(session, spec):
    """A data-free experiment's teacher is trained by a spec of its own."""
    teacher = json.loads(spec.read_bytes()).get("teacher", {})
    if (source := HERE / f"teacher-{teacher.get('model')}.json").exists() and "weights" in teacher:
        result = session.run(source, until="teacher")
        if result.status != "ok":
            raise SystemExit(result.error)
        stage = next(stage for stage in result.stages if stage.name == "teacher")
        shutil.copyfile(HERE / ".kdpipe/stages" / stage.id / "model.safetensors", HERE / teacher["weights"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(PUBLISHED | ON_A_GPU))
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - (PUBLISHED | ON_A_GPU).keys():
        parser.error(f"no such experiment: {', '.join(unknown)}")
    print("| experiment | published top-1 | ours | minutes |\n| --- | --- | --- | --- |")
    with kdpipe.Session() as session:
        for name in arguments.names or PUBLISHED:
            provide_teacher(session, spec := HERE / f"{name}.json")
            result = session.run(spec, overrides=dict(map(parse_override, arguments.set)))
            ours = result.error or ", ".join(f"{role} {100 * top1:.2f}" for role, top1 in result.accuracy.items())
            manifests = [HERE / ".kdpipe/stages" / stage.id / "manifest.json" for stage in result.stages]
            seconds = sum(json.loads(path.read_bytes())["seconds"] for path in manifests if path.exists())
            print(f"| {name} | {(PUBLISHED | ON_A_GPU)[name]} | {ours} | {seconds / 60:.1f} |", flush=True)


if __name__ == "__main__":
    main()
