"""The one-line spec against a plain fine-tune, on five data sets, each whole and with 20 photos a class.

    python benchmarks/suite.py DATA OUT [--quick] [--cases NAME...] [--set KEY=VALUE]... [--only plain|kdpipe] [--test]

DATA holds flowers, grocery, textures, aerial/Images and elpv; docs/performance.md says where they come from.

Both tools get the splits that kdpipe finds in a whole set. A case called NAME-20 gives both the same 20 training photos
a class and nothing else. Each final model is scored here, on the whole set's splits. Scores are those of the validation
split, which is what defaults are judged on. --test adds the test split, for reporting.

kdpipe's time is the whole command's, from an empty store. The plain fine-tune (plain.py) runs at two rates. It gets the
scores of the one that is better on validation, and the time of the quicker. Its results are kept in OUT, and so are
kdpipe's, under --trial: a later command with the same trial runs only the cases that are missing.
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from measure import watched

import kdpipe
from kdpipe.data.listing import SPLITS
from kdpipe.data.reading import read_source
from kdpipe.pipeline.store import Store
from kdpipe.planning.files import Files, Memo
from kdpipe.planning.sources import Sources
from kdpipe.specs.model import Spec

SOURCES = {
    "flowers": {"path": "flowers"},
    "grocery": {"path": "grocery"},
    "textures": {"path": "textures"},
    "aerial": {"path": "aerial/Images"},
    "elpv": {"path": "elpv/labels.csv", "columns": {"label": 2}},
}
CASES = [*SOURCES, *(f"{name}-20" for name in SOURCES)]
QUICK = ["textures", "flowers-20", "textures-20", "elpv-20"]
RATES, FEW = (1e-3, 3e-4), 20
# kdpipe's workers keep freed memory, which makes a step a third quicker. The plain fine-tune gets the same.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def kept(path, compute):
    if not path.exists():
        content = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return json.loads(path.read_text())


def splits_of(source, store):
    """The classes, and each split's [path, class number] pairs."""
    result = kdpipe.run({"data": source}, until="data", store=store, progress=False)
    assert result.status == "ok", result.error
    folder, spec = store / "stages" / result.stages[0].id, Spec.model_validate({"data": source})
    listed = Sources(spec, Files(Store(store), Memo())).main(spec.data.path).content.source
    items, splits = read_source(listed).items, {name: [] for name in SPLITS}
    for position, label, split in np.load(folder / "index.npy").tolist():
        splits[SPLITS[split]].append([str(Path(listed.root, items[position].name)), label])
    return splits | {"classes": json.loads((folder / "facts.json").read_text())["classes"]}


def few_of(pairs, seed=0, count=FEW):
    by_class = defaultdict(list)
    for pair in random.Random(seed).sample(pairs, len(pairs)):
        by_class[pair[1]].append(pair)
    return [pair for members in by_class.values() for pair in members[:count]]


def as_list(pairs, classes, path):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((image, classes[label]) for image, label in pairs)])
    return {"path": str(path)}


def prepare(case, data, out):
    """The spec's data block, and the splits. They are also written where plain.py reads them."""
    name = case.removesuffix("-20")
    source = SOURCES[name] | {"path": str(data / SOURCES[name]["path"])}
    splits = kept(out / "splits" / f"{name}.json", lambda: splits_of(source, out / ".kdpipe"))
    if case != name:
        splits = kept(out / "splits" / f"{case}.json", lambda: splits | {"train": few_of(splits["train"])})
        source = as_list(splits["train"], splits["classes"], out / "splits" / f"{case}.csv")
    return source, splits


def plain(case, splits, out, rates):
    def train(rate):
        command = [sys.executable, Path(__file__).with_name("plain.py"), out / "splits" / f"{case}.json", str(rate)]
        return json.loads(subprocess.check_output(command, env=os.environ | KEEP_MEMORY))

    runs = [kept(out / "plain" / f"{case}-{rate}.json", partial(train, rate)) for rate in rates]
    best = max(runs, key=lambda run: scores(run["val"], splits["val"])[0])
    return best | {"seconds": min(run["seconds"] for run in runs)}


def answers(model, pairs, classes):
    return [classes.index(each.label) for each in kdpipe.predict(model, [path for path, _ in pairs])]


def ours(source, splits, folder, settings):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (spec := folder / "spec.json").write_text(json.dumps({"data": source}))
    command = [sys.executable, "-m", "kdpipe", "run", spec, "--json", *(f"--set={each}" for each in settings)]
    output, seconds, memory = watched(command)
    result = json.loads(output)
    assert result["model"], result["error"]
    found = {split: answers(result["model"], splits[split], splits["classes"]) for split in ("val", "test")}
    return found | {"seconds": seconds, "memory": memory}


def scores(said, pairs):
    """Top-1 and balanced accuracy."""
    labels = np.array([label for _, label in pairs])
    right = np.array(said) == labels
    return right.mean(), np.mean([right[labels == label].mean() for label in np.unique(labels)])


def show(title, rows, shown):
    """`rows` holds each case's splits, and its runs by tool. In all, each case's error rate counts alike."""
    print(f"\n{title}")
    errors, seconds = defaultdict(float), defaultdict(float)
    for case, (splits, runs) in rows.items():
        for tool, run in runs.items():
            found = {split: scores(run[split], splits[split]) for split in shown}
            said = ", ".join(
                f"{split} {top1:.1%} (balanced {balanced:.1%})" for split, (top1, balanced) in found.items()
            )
            print(f"  {case:12} {tool:7} {run['seconds']:5.0f} s, {said}")
            seconds[tool] += run["seconds"]
            for split, (top1, _) in found.items():
                errors[tool, split] += 1 - top1
    if len(seconds) == 2:
        said = ", ".join(f"{errors['kdpipe', s] / errors['plain', s]:.2f}x the errors on {s}" for s in shown)
        print(f"  in all: {seconds['kdpipe'] / seconds['plain']:.2f}x the time, {said}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--quick", dest="cases", action="store_const", const=QUICK, help="the four smallest cases")
    parser.add_argument("--trial", default="default", help="the name that kdpipe's results are kept under")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--only", choices=("plain", "kdpipe"))
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    parser.add_argument("--test", action="store_true")
    arguments = parser.parse_args()
    out, groups = arguments.out.absolute(), defaultdict(dict)
    for case in arguments.cases:
        (source, splits), runs = prepare(case, arguments.data.absolute(), out), {}
        if arguments.only != "kdpipe":
            runs["plain"] = plain(case, splits, out, arguments.rates)
        if arguments.only != "plain":
            folder = out / "trials" / arguments.trial / case
            runs["kdpipe"] = kept(folder.with_suffix(".json"), partial(ours, source, splits, folder, arguments.set))
        groups["whole sets" if case in SOURCES else f"{FEW} photos a class"][case] = splits, runs
    for title, rows in groups.items():
        show(title, rows, ("val", "test") if arguments.test else ("val",))


if __name__ == "__main__":
    main()
