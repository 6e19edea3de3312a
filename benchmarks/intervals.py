"""How often details.interval holds the delivered model's true accuracy, over many draws of few images.

    python benchmarks/intervals.py OUT [--draws N] [--first SEED] [--each N] [--set KEY=VALUE]...

Each draw gives the one-line spec a few images a class of the quickstart's sample. The true accuracy is the delivered
file's on 2,000 images that were not drawn.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

import kdpipe
from kdpipe.finished import open_model

SAMPLE, UNSEEN = Path(kdpipe.__file__).parent / "sample/fashion-mnist/clothes.npz", 2000


def draw(session, images, labels, seed, arguments):
    """The interval, and the true accuracy."""
    order = np.random.default_rng(seed).permutation(len(labels))
    unseen, pool = order[:UNSEEN], order[UNSEEN:]
    drawn = np.concatenate([pool[labels[pool] == label][: arguments.each] for label in np.unique(labels)])
    (folder := arguments.out.absolute() / str(seed)).mkdir(parents=True)
    np.savez(folder / "drawn.npz", x_train=images[drawn], y_train=labels[drawn])
    (spec := folder / "spec.json").write_text(json.dumps({"data": {"path": "drawn.npz"}}))
    result = session.run(spec, overrides={key: json.loads(value) for key, value in arguments.set})
    assert result.model, result.error
    model = open_model(result.model)
    right = [model.classify(images[row])[0] == labels[row] for row in unseen]
    shutil.rmtree(folder)
    return *result.details["interval"], np.mean(right)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--draws", type=int, default=40)
    parser.add_argument("--first", type=int, default=0, help="the first draw's seed")
    parser.add_argument("--each", type=int, default=12, help="images a class")
    parser.add_argument("--set", action="append", default=[], type=lambda text: text.split("=", 1), help="in JSON")
    arguments, held = parser.parse_args(), 0
    with np.load(SAMPLE) as sample, kdpipe.Session(progress=False) as session:
        images, labels = sample["x_train"], sample["y_train"]
        for count, seed in enumerate(range(arguments.first, arguments.first + arguments.draws), 1):
            low, high, truth = draw(session, images, labels, seed, arguments)
            held += low <= truth <= high
            print(f"{low:.1%} to {high:.1%}, truly {truth:.1%}: held {held} times in {count}", flush=True)


if __name__ == "__main__":
    main()
