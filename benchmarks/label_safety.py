"""Builds cases whose labels crops or flips would destroy, from ordinary photos, and shows what kdpipe decides.

    python benchmarks/label_safety.py PHOTOS OUT [--run] [--cases NAME...]

Without --run it only plans, which takes seconds a case. With it, the one-line spec is run to the end, less
the baseline.
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageDraw

import kdpipe

SIDE, FLAW, PHOTOS, FLAWED_SHARE = 224, 12, 1200, 0.05


def flaw(image, chance, at_edge):
    """One photo in twenty gets a small black dot with a white rim."""
    if chance.random() > FLAWED_SHARE:
        return "good"
    x, y = (chance.randrange(2, SIDE - FLAW - 2) for _ in range(2))
    if at_edge:
        x, y = chance.sample([x, chance.choice([2, SIDE - FLAW - 2])], 2)
    ImageDraw.Draw(image).ellipse((x, y, x + FLAW, y + FLAW), fill="black", outline="white", width=2)
    return "flawed"


def arrow(image, chance):
    label, x, y = chance.choice(["left", "right"]), chance.randrange(90, 134), chance.randrange(90, 134)
    tip = 40 if label == "right" else -40
    ImageDraw.Draw(image).polygon([(x + tip, y), (x - tip, y - 25), (x - tip, y + 25)], fill="white", outline="black")
    return label


CASES = {
    "flaw-at-edge": lambda image, chance: flaw(image, chance, at_edge=True),
    "flaw-anywhere": lambda image, chance: flaw(image, chance, at_edge=False),
    "left-right": arrow,
}


def build(photos, folder, case):
    """A third of the photos are the test split, so that the rare class has enough of them to be scored."""
    chance = random.Random(0)
    for number, path in enumerate(chance.sample(sorted(photos.rglob("*.jpg")), PHOTOS * 3 // 2)):
        image = Image.open(path).convert("RGB").resize((SIDE, SIDE))
        target = folder / ("train" if number < PHOTOS else "test") / CASES[case](image, chance)
        target.mkdir(parents=True, exist_ok=True)
        image.save(target / f"{number}.jpg", quality=92)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--run", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    with kdpipe.Session(progress=arguments.run) as session:
        for case in arguments.cases:
            if not (folder := arguments.out / case).exists():
                build(arguments.photos, folder, case)
            spec, store = {"name": case, "data": {"path": folder}}, arguments.out / ".kdpipe"
            result = session.plan(spec, store=store)
            print(f"{case}: {result.error or result.recipe['augment']}", flush=True)
            if arguments.run:
                result = session.run(spec | {"baseline": False}, store=store, out=arguments.out / "runs" / case)
                for role, scores in result.details["scores"].items():
                    print(f"  {role} recall:", dict(zip(result.details["classes"], scores["recall"], strict=True)))
                print(*result.notes, sep="\n")


if __name__ == "__main__":
    main()
