"""Every method that learns from images, on one part of CIFAR-100: a ResNet-56 teaches a ResNet-8.

    python benchmarks/methods.py CIFAR100 RESNET56_WEIGHTS OUT [--classes N] [--epochs N] [--seeds N] [--only ROW...]

A row's baseline is its own student, on labels alone, for the same epochs. OUT keeps the store, so a rerun goes on.
"""

import argparse
import json
import statistics
from pathlib import Path

from subsets import cifar_subset

import kdpipe
from kdpipe.specs.methods import METHODS

IMAGES_A_CLASS = 250
SMALL_TEACHER = {"model": "cifar_resnet8"}
ROWS = {name: {"distill.method": name} for name, info in METHODS.items() if info.needs != "no data"}
ROWS |= {
    "kd, standardised": {"distill.standardise": True},
    "kd + attention": {"distill.add": {"attention": 1}},
    "hint, then annealed kd": {"init": {"method": "hint"}, "distill.anneal": True},
    "fsp, then labels": {"init": {"method": "fsp"}, "distill.method": "labels"},
    "apprentice, ternary": {"distill.method": "apprentice", "distill.precision": "ternary"},
}
ROWS["born_again"] |= {"teacher": {}}
ROWS |= {
    f"{name} to cifar_resnet14": {"init": {"method": name}, "teacher": SMALL_TEACHER, "student.model": "cifar_resnet14"}
    for name in ("net2net", "morphism")
}


def base_spec(arguments):
    data = arguments.out.absolute() / f"cifar100-{arguments.classes}.npz"
    names = cifar_subset(arguments.cifar100, data, arguments.classes, IMAGES_A_CLASS)
    teacher = {"model": "cifar_resnet56", "weights": arguments.weights.absolute(), "classes": names, "image_size": 32}
    teacher |= {"mean": [0.507, 0.4865, 0.4409], "std": [0.2673, 0.2564, 0.2761]}
    spec = {"data": {"path": data, "augment": True}, "teacher": teacher, "student": {"model": "cifar_resnet8"}}
    return spec | {"distill": {"epochs": arguments.epochs}}


def measured(result, store):
    assert result.status == "ok", result.error
    facts = {
        s.name: json.loads((store / "stages" / s.id / "facts.json").read_bytes())
        for s in result.stages
        if s.name in ("distill", "baseline", "evaluate")
    }
    scores = facts["evaluate"]["scores"]
    return {
        "val": 100 * facts["distill"]["val"]["top1"],
        "test": 100 * scores["student"]["top1"],
        "gain": 100 * facts["evaluate"]["gain"]["value"],
        "seconds": statistics.median(record["seconds"] for record in facts["distill"]["history"]),
    }


def parser_for(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("cifar100", "weights", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=24)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
    return parser


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    spec, store = base_spec(arguments), arguments.out.absolute() / ".kdpipe"
    SMALL_TEACHER["epochs"] = arguments.epochs
    print("| method | validation | test | gain on test | seconds an epoch |\n| --- | --- | --- | --- | --- |")
    with kdpipe.Session(progress=False) as session:
        for row in arguments.only:
            options = {"store": store, "out": arguments.out / "runs", "until": "evaluate"}
            runs = [
                measured(session.run(spec, overrides=ROWS[row] | {"seed": seed}, **options), store)
                for seed in range(arguments.seeds)
            ]
            mean = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
            print("| {} | {val:.1f} | {test:.1f} | {gain:+.1f} | {seconds:.2g} |".format(row, **mean), flush=True)


if __name__ == "__main__":
    main()
