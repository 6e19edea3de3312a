"""kdpipe against torchdistill, on the same images, models and threads.

    pip install ".[benchmark]"
    python benchmarks/peer.py photos PHOTOS
    python benchmarks/peer.py resnet20 CIFAR10 --teacher RESNET56_WEIGHTS
    python benchmarks/peer.py resnet8 CIFAR10 --teacher RESNET56_WEIGHTS

kdpipe runs from an empty store: start-up, decoding, the teacher's passes, validation and checkpoints all count.
torchdistill gets its images decoded, and its start-up is free. Its steady rate is sampled in each precision, with and
without loader processes, and the best is taken.

In photos, each has its own recipe for 20 epochs, and --whole trains torchdistill to the end to compare accuracy.
resnet20 gives both the same recipe. resnet8 runs torchdistill's usual recipe for 8 epochs, and then kdpipe's
own for more and more epochs, until its validation accuracy is as high.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measure import watched

CIFAR = {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2023, 0.1994, 0.2010]}
RECIPES = {
    "photos": {"epochs": 20, "batch_size": 32, "optimizer": "adamw", "lr": 5e-4, "weight_decay": 0.01},
    "resnet20": {"epochs": 30, "batch_size": 128, "optimizer": "sgd", "lr": 0.1, "weight_decay": 5e-4},
    "resnet8": {"epochs": 8, "batch_size": 64, "optimizer": "sgd", "lr": 0.1, "weight_decay": 1e-4},
}


def spec_for(arguments, distill):
    spec = {"data": {"path": str(arguments.data.absolute()), "augment": True}, "baseline": False}
    if arguments.case == "photos":
        spec["distill"] = distill
        spec["data"]["image_size"] = 224
        spec["teacher"] = {"model": "timm:resnet50.a1_in1k", "image_size": 224}
        return spec | {"student": {"model": "timm:mobilenetv3_small_100.lamb_in1k"}}
    spec["distill"] = distill | {"temperature": 4, "alpha": 0.9, "features": 0, "labels_overrule": False}
    spec["teacher"] = {"model": "cifar_resnet56", "weights": str(arguments.teacher.absolute()), "image_size": 32}
    spec["teacher"] |= CIFAR
    return spec | {"student": {"model": f"cifar_{arguments.case}"}}


def own(spec, folder):
    folder.mkdir()
    (path := folder / "spec.json").write_text(json.dumps(spec))
    command = [sys.executable, "-m", "kdpipe", "run", path, "--json"]
    output, seconds, memory = watched([*command, "--until=distill"])
    result = json.loads(output)
    assert result["status"] == "ok", result["error"]
    stages = ", ".join(f"{stage['name']} {stage['seconds']:.0f}" for stage in result["stages"])
    val = torchdistill(folder, "score")[0]
    rate = spec["distill"]["epochs"] * result["images"]["train"] / seconds
    print(f"kdpipe, {result['recipe']['distill']}; {result['recipe']['targets']}")
    print(f"  {seconds:.0f} s ({stages}), {rate:.0f} images/s, {memory:.2f} GB, {accuracies(val)}", flush=True)
    return {"seconds": seconds, "rate": rate, **val}


def accuracies(scores):
    return f"validation {scores['val']:.1%}, test {scores['test']:.1%}"


def torchdistill(folder, *arguments):
    script = Path(__file__).with_name("peer_torchdistill.py")
    output, _, memory = watched([sys.executable, script, folder, *map(str, arguments)])
    return json.loads(output), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=RECIPES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", type=Path)
    parser.add_argument("--whole", action="store_true")
    arguments = parser.parse_args()
    recipe, same_epochs = RECIPES[arguments.case], arguments.case != "resnet8"
    distill = {"photos": {"epochs": recipe["epochs"]}, "resnet20": recipe, "resnet8": {"epochs": 3}}[arguments.case]
    with tempfile.TemporaryDirectory() as scratch:
        first = Path(scratch, "first")
        ours = own(spec_for(arguments, distill), first)
        is_whole = arguments.whole or not same_epochs
        peer, memory = torchdistill(first, "train" if is_whole else "sample", json.dumps(recipe))
        print(f"torchdistill, sampled images/s: {peer['rates']}; {memory:.2f} GB")
        if is_whole:
            print(f"torchdistill, in full: {peer['seconds']:.0f} s, {accuracies(peer)}")
        if same_epochs:
            print(f"ratio of the rates: {ours['rate'] / max(peer['rates'].values()):.2f}x")
            return
        for epochs in (4, 5, 6, 8):
            if ours["val"] < peer["val"]:
                ours = own(spec_for(arguments, {"epochs": epochs}), Path(scratch, str(epochs)))
        reached = "" if ours["val"] >= peer["val"] else ", without reaching its accuracy"
        print(f"better-recipe ratio: {peer['seconds'] / ours['seconds']:.2f}x{reached}")


if __name__ == "__main__":
    main()
