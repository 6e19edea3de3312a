"""Stored views against a live teacher, over three seeds, on a part of CIFAR-10: a ResNet-56 teaches a ResNet-8.

python benchmarks/stored_views.py CIFAR10 RESNET56_WEIGHTS OUT
"""

import argparse
import json
import statistics
from pathlib import Path

from peer import CIFAR
from subsets import cifar_subset

import kdpipe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("cifar10", "weights", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--each", type=int, default=1000, help="training images a class")
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()
    data, store = arguments.out.absolute() / f"cifar10-{arguments.each}.npz", arguments.out.absolute() / ".kdpipe"
    cifar_subset(arguments.cifar10, data, 10, arguments.each)
    spec = {"data": {"path": data, "augment": True}, "student": {"model": "cifar_resnet8"}, "baseline": False}
    spec["teacher"] = {"model": "cifar_resnet56", "weights": arguments.weights.absolute(), "image_size": 32} | CIFAR
    spec |= {"distill": {"epochs": arguments.epochs}, "sweep": {"seed": [0, 1, 2]}}
    with kdpipe.Session(progress=False) as session:
        for views in (None, "live"):
            overrides = {"distill.views": views}
            result = session.run(spec, store=store, out=arguments.out / "runs", overrides=overrides, until="evaluate")
            ids = [stage.id for run in result.runs for stage in run.stages if stage.name == "evaluate"]
            facts = [json.loads((store / "stages" / each / "facts.json").read_bytes()) for each in ids]
            scores = [round(100 * each["scores"]["student"]["top1"], 2) for each in facts]
            print(
                f"{result.runs[0].recipe['targets']}: test top-1 {scores}, mean {statistics.fmean(scores):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
