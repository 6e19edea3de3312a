"""Both data-free methods with their defaults, from small MNIST teachers that are not the papers' LeNet.

    python benchmarks/data_free.py MNIST OUT [--teachers NAME...] [--methods NAME...] [--set KEY=VALUE]...

MNIST is a folder of the four gzipped IDX files. OUT keeps the teachers, specs and store, so a rerun goes on.
"""

import argparse
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

EPOCHS, BATCH_SIZE = 2, 64


def unit(inputs, outputs, kernel=3, stride=1):
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def pooled(num_classes):
    """Max pooling, and a hidden linear layer."""
    maps = [*unit(1, 16), nn.MaxPool2d(2), *unit(16, 32), nn.MaxPool2d(2)]
    return nn.Sequential(*maps, nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, num_classes))


def averaged(num_classes):
    """Strides, and a global average."""
    maps = [*unit(1, 16, stride=2), *unit(16, 32, stride=2), *unit(32, 32), *unit(32, 64, stride=2)]
    return nn.Sequential(*maps, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))


def plain(num_classes):
    """No batch norm."""
    maps = [nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*maps, nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, num_classes))


def mixed(num_classes):
    """A stride, max pooling, a global average and dropout. No default was chosen on it: keep it that way."""
    maps = [*unit(1, 16, 5, stride=2), *unit(16, 24), nn.MaxPool2d(2), *unit(24, 48)]
    return nn.Sequential(*maps, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(48, num_classes))


TEACHERS = {
    "pooled": (pooled, {"image_size": 28, "mean": 0.1307, "std": 0.3081}),
    "averaged": (averaged, {"image_size": 32, "mean": 0.5, "std": 0.5}),
    "plain": (plain, {"image_size": 28, "mean": 0.0, "std": 1.0}),
    "mixed": (mixed, {"image_size": 28, "mean": 0.0, "std": 1.0}),
}


def read_idx(path, header):
    return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))


def trained(factory, mnist, image_size, mean, std):
    """By plain torch, as a user's teacher would be."""
    pixels = read_idx(mnist / "train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    images = (F.interpolate(pixels / 255, image_size, mode="bilinear") - mean) / std
    labels = read_idx(mnist / "train-labels-idx1-ubyte.gz", 8).long()
    torch.manual_seed(0)
    teacher = factory(10).to(memory_format=torch.channels_last)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(labels)).split(BATCH_SIZE)]
    optimizer = torch.optim.Adam(teacher.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        F.cross_entropy(teacher(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return teacher.state_dict()


def write_spec(name, mnist, out):
    factory, preparation = TEACHERS[name]
    if not (weights := out / f"{name}.pt").exists():
        torch.save(trained(factory, mnist, **preparation), weights)
    if not (code := out / "teachers.py").exists():
        shutil.copyfile(__file__, code)  # it is part of the stages' keys, so an edit here must not reach it
    teacher = {"model": f"{code.name}:{name}", "weights": weights.name} | preparation
    (spec := out / f"{name}.json").write_text(json.dumps({"teacher": teacher, "data": {"path": str(mnist)}}))
    return spec


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("mnist", "out"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--teachers", nargs="+", choices=TEACHERS, default=list(TEACHERS))
    parser.add_argument("--methods", nargs="+", choices=["dafl", "data_free"], default=["dafl", "data_free"])
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print("| teacher | method | top-1 on test images |\n| --- | --- | --- |")
    for name in arguments.teachers:
        spec = write_spec(name, arguments.mnist, arguments.out)
        for method in arguments.methods:
            settings = [
                f"--set={each}" for each in (f"name={name}-{method}", f"distill.method={method}", *arguments.set)
            ]
            command = [sys.executable, "-m", "kdpipe", "run", spec, "--json", *settings]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
            scores = ", ".join(f"{role} {100 * top1:.2f}" for role, top1 in result["accuracy"].items())
            print(f"| {name} | {method} | {scores or result['error']} |", flush=True)


if __name__ == "__main__":
    main()
