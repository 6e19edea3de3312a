"""Runs the papers' experiments, and prints the published figure beside ours. docs/results.md says what data/ must hold.

python examples/papers/run.py [NAME...] [--short] [--set KEY=VALUE]...
"""

import argparse
import json
import shutil
from pathlib import Path

import kdpipe
from kdpipe.specs.load import parse_override

HERE = Path(__file__).resolve().parent
DATA, STAGES = HERE / "data", HERE / ".kdpipe/stages"
PUBLISHED = {
    "hinton": "teacher 99.33, alone 98.54, distilled 99.26",
    "data-free-lenet": "98.20",
    "dafl-lenet": "98.20",
    "data-free-mlp": "97.91",
    "data-free-cifar": "92.22, ResNet-34 to ResNet-18",
    "fsp-small-25": "FitNet 88.57, FSP 88.70",
    "fsp-small-62": "FitNet 88.57, FSP 88.70",
    "fsp-small-alone": "87.91",
    "fsp-fast": "teacher 91.75, short run 90.64, FSP 92.14",
    "fsp-fast-plain": "none",
    "fsp-transfer": "teacher 77.72, FitNet 70.19, FSP 74.26, on birds",
    "fsp-transfer-alone": "47.73, on birds",
}
ON_A_GPU = {
    "gpu-data-free-cifar": "92.22, ResNet-34 to ResNet-18",
    "gpu-cifar100-resnet56-20": "teacher 72.34, alone 69.06, distilled 70.66",
    "gpu-cifar100-resnet32x4-8x4": "teacher 79.42, alone 72.50, distilled 73.33",
}
EXPERIMENTS = PUBLISHED | ON_A_GPU


def cut(source, target, **counts):
    """Copies the first images of each class: as many as `counts` gives for the split."""
    for split, count in counts.items():
        folders = [folder for folder in (source / split).glob("*") if folder.is_dir()]
        if not folders:
            raise SystemExit(f"{source / split} must hold a folder for each class.")
        for folder in folders:
            (copy := target / split / folder.name).mkdir(parents=True, exist_ok=True)
            for image in sorted(folder.iterdir())[:count]:
                if not (copy / image.name).exists():
                    shutil.copyfile(image, copy / image.name)
    return target


def provide_teacher(session, teacher):
    """A data-free experiment's teacher is trained by a spec of its own."""
    if (source := HERE / f"teacher-{teacher.get('model')}.json").exists() and "weights" in teacher:
        result = session.run(source, until="teacher")
        if result.status != "ok":
            raise SystemExit(result.error)
        stage = next(stage for stage in result.stages if stage.name == "teacher")
        shutil.copyfile(STAGES / stage.id / "model.safetensors", HERE / teacher["weights"])


def shortened(name, spec):
    """One epoch on a few images, which shows that a long spec runs through."""
    source = HERE / spec["data"]["path"]
    few = cut(source, source.with_name(f"{source.name}-short"), train=10, test=2)
    epochs = {f"{key}.epochs": 1 for key in ("teacher", "distill") if "epochs" in spec[key]}
    return {"name": f"{name}-short", "data.path": str(few), "distill.batch_size": 16, "teacher.check": False, **epochs}


def run(session, name, short, overrides):
    spec = json.loads((path := HERE / f"{name}.json").read_bytes())
    provide_teacher(session, spec.get("teacher", {}))
    if spec["data"]["path"] == "data/cifar10-subset":
        cut(DATA / "cifar10", DATA / "cifar10-subset", train=400, test=None)
    return session.run(path, overrides=(shortened(name, spec) if short else {}) | overrides)


def minutes(result):
    """What its stages took when they were built, cached or not."""
    manifests = [STAGES / stage.id / "manifest.json" for stage in result.stages if stage.id]
    return sum(json.loads(path.read_bytes())["seconds"] for path in manifests if path.exists()) / 60


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(EXPERIMENTS))
    parser.add_argument("--short", action="store_true", help="run the GPU specs for one epoch on a few images")
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - (ON_A_GPU if arguments.short else EXPERIMENTS).keys():
        parser.error(f"no such {'GPU ' * arguments.short}experiment: {', '.join(sorted(unknown))}")
    failed = False
    print("| experiment | published top-1 | ours | minutes |\n| --- | --- | --- | --- |")
    with kdpipe.Session() as session:
        for name in arguments.names or (ON_A_GPU if arguments.short else PUBLISHED):
            result = run(session, name, arguments.short, dict(map(parse_override, arguments.set)))
            ours = result.error or ", ".join(f"{role} {100 * top1:.2f}" for role, top1 in result.accuracy.items())
            print(f"| {name} | {EXPERIMENTS[name]} | {ours} | {minutes(result):.1f} |", flush=True)
            failed |= not result.model if arguments.short else result.status != "ok"  # a short run may stay at chance
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
