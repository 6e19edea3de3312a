"""Distils from class names on the suite's sets, and scores on test labels that the run never sees.

    python benchmarks/no_labels.py DATA OUT NAME [--steps STEP...] [--set KEY=VALUE]...

The training photos of the set NAME (see suite.py) go into one folder, under names that hide their class. The steps are:

    names    the classes' names alone, from an empty store
    picked   two labels a class, for the photos that `kdpipe label` picks
    random   as many labels, for random photos
    teacher  a trained teacher (the bundle in OUT/runs/picked) without labels, and then with all of them

The steps share a store, so only the time of the first includes the teacher's pass.
"""

import argparse
import csv
import json
import random
import shutil
import sys
from pathlib import Path

from measure import watched
from suite import SOURCES, answers, as_list, prepare, scores

STEPS, LABELS_A_CLASS = ("names", "picked", "random", "teacher"), 2


class Trial:
    def __init__(self, arguments):
        self.out, self.settings = arguments.out.absolute(), [f"--set={each}" for each in arguments.set]
        self.splits = prepare(arguments.name, arguments.data.absolute(), self.out)[1]
        self.classes, self.truth = self.splits["classes"], {}
        (self.out / "heap").mkdir(exist_ok=True)
        for number, (path, label) in enumerate(
            random.Random(0).sample(self.splits["train"], len(self.splits["train"]))
        ):
            self.truth[name := f"heap/{number}{Path(path).suffix}"] = label
            shutil.copyfile(path, self.out / name)

    def command(self, verb, name, spec, *options):
        (path := self.out / f"{name}.json").write_text(json.dumps(spec))
        output, seconds, _ = watched([sys.executable, "-m", "kdpipe", verb, path, "--json", *self.settings, *options])
        result = json.loads(output)
        assert result["status"] == "ok", result["error"]
        stages = ", ".join(f"{each['name']} {each['seconds']:.0f}" for each in result["stages"] if each["seconds"] >= 1)
        print(f"{name}, {verb}: {seconds:.0f} s ({stages})", flush=True)
        return result

    def spec(self, labelled=()):
        data = {"unlabeled": "heap", "classes": self.classes}
        pairs = [(image, self.truth[image]) for image in labelled]
        return {"data": data | (as_list(pairs, self.classes, self.out / "labels.csv") if pairs else {})}

    def run(self, name, spec):
        model = Path(self.command("run", name, spec)["model"])
        for split in ("val", "test"):
            pairs = self.splits[split]
            print(f"  {split}: {scores(answers(model, pairs, self.classes), pairs)[0]:.1%}", flush=True)
        print(f"  {model.stat().st_size / 1e6:.1f} MB")

    def names(self):
        self.run("names", self.spec())

    def picked(self):
        self.command("label", "names", self.spec(), f"--count={LABELS_A_CLASS * len(self.classes)}")
        with (self.out / "to-label.csv").open(encoding="utf-8-sig") as file:
            self.run("picked", self.spec([row["image"] for row in csv.DictReader(file)]))

    def random(self):
        self.run("random", self.spec(list(self.truth)[: LABELS_A_CLASS * len(self.classes)]))

    def teacher(self):
        teacher = {"teacher": {"model": "runs/picked"}, "baseline": False}
        self.run("unlabelled", teacher | {"data": {"unlabeled": "heap"}})
        self.run("labelled", teacher | {"data": {"path": self.spec(self.truth)["data"]["path"]}})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("name", choices=SOURCES)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    trial = Trial(arguments)
    for step in arguments.steps:
        getattr(trial, step)()


if __name__ == "__main__":
    main()
