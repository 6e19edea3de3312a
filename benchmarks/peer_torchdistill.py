"""torchdistill's side of peer.py. It takes the images, the split and the teacher from a finished kdpipe run."""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchdistill.core.distillation import get_distillation_box
from torchvision import transforms

from kdpipe.data.images import Images
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Job
from kdpipe.models import layers
from kdpipe.models.build import build, load
from kdpipe.record import Built, Record
from kdpipe.training.inference import logits_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SAMPLED_SECONDS = 6


class Inputs(Record):
    data: Path
    teacher: Built[NetworkFacts]
    student: Built[NetworkFacts]


class Pictures(torch.utils.data.Dataset):
    def __init__(self, images, blueprint):
        self.pixels, self.labels, side = images.pixels(), images.labels.tolist(), blueprint.size[0]
        crop = transforms.RandomCrop(side, 4) if side <= 64 else transforms.RandomResizedCrop(side, (0.35, 1))
        normalise = transforms.Normalize(blueprint.mean, blueprint.std)
        self.transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalise])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.pixels[row])), self.labels[row]


def make_box(job, recipe, workers):
    teacher, blueprint = load(job.inputs.teacher, job), load(job.inputs.student, job).blueprint
    pretrained = blueprint.model.startswith("timm:")
    # One normalised batch serves both networks.
    student = build(blueprint, job, pretrained)
    student.scale, student.shift = teacher.scale, teacher.shift
    if pretrained:
        layers.freeze_stem(student)  # which spares it a third of a step
    for network in (teacher, student):
        network.to(DEVICE).use_channels_last()
    ends = {"path": ".", "io": "output"}
    outputs = {f"{role}_module_{key}": value for role in ("student", "teacher") for key, value in ends.items()}
    loss = {"key": "KDLoss", "kwargs": outputs | {"temperature": 4, "alpha": 0.1}}
    loader = {"batch_size": recipe["batch_size"], "num_workers": workers, "pin_memory": DEVICE.type == "cuda"}
    rates = {"lr": recipe["lr"], "weight_decay": recipe["weight_decay"], "fused": True}
    sgd, epochs = recipe["optimizer"] == "sgd", recipe["epochs"]
    config = {
        "num_epochs": epochs,
        "train_data_loader": {
            "dataset_id": "train",
            "sampler": {"class_or_func": torch.utils.data.RandomSampler},
            "kwargs": loader | {"drop_last": True},
        },
        "teacher": {"forward_proc": "forward_batch_only", "requires_grad": False},
        "student": {"forward_proc": "forward_batch_only"},
        "optimizer": {"key": "SGD", "kwargs": rates | {"momentum": 0.9}} if sgd else {"key": "AdamW", "kwargs": rates},
        "scheduler": {"key": "MultiStepLR", "kwargs": {"milestones": [epochs // 2, 3 * epochs // 4], "gamma": 0.1}},
        "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": {"kd": {"criterion": loss, "weight": 1}}}},
    }
    data = {"train": Pictures(Images(job.inputs.data, "train"), teacher.blueprint)}
    return get_distillation_box(teacher.body, student.body, data, config, DEVICE, None, False, 1), student


def steps(box, epochs, bfloat16):
    for epoch in range(epochs):
        box.pre_epoch_process(epoch=epoch)
        for images, labels, extra in box.train_data_loader:
            images = images.to(DEVICE, memory_format=torch.channels_last, non_blocking=True)
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bfloat16):
                loss = box.forward_process(images, labels.to(DEVICE, non_blocking=True), extra)
            box.post_forward_process(loss=loss)
            yield loss
        box.post_epoch_process()


def sampled_rate(job, recipe, bfloat16, workers):
    running = steps(make_box(job, recipe, workers)[0], recipe["epochs"], bfloat16)
    [*itertools.islice(running, 2 if DEVICE.type == "cpu" else 40)][-1].item()
    started = time.perf_counter()
    count, loss = next(step for step in enumerate(running, 1) if time.perf_counter() - started > SAMPLED_SECONDS)
    loss.item()
    return round(count * recipe["batch_size"] / (time.perf_counter() - started), 1)


def scores(job, network):
    splits = {name: Images(job.inputs.data, name) for name in ("val", "test")}
    answers = {name: logits_of(network.eval(), each, np.arange(len(each))).argmax(1) for name, each in splits.items()}
    return {name: float((answers[name] == each.labels).mean()) for name, each in splits.items()}


def main(folder, action, recipe="{}"):
    stages = {path.name.partition("-")[0]: path for path in Path(folder).glob(".kdpipe/stages/*")}
    teacher, student = (
        Built(each, NetworkFacts) for each in (stages.get("finetune") or stages["teacher"], stages["distill"])
    )
    job = Job(Path(folder), Path(folder), None, Inputs(stages["data"], teacher, student))
    if action == "score":
        return scores(job, load(job.inputs.student, job).to(DEVICE).use_channels_last())
    torch.backends.cudnn.benchmark, recipe = True, json.loads(recipe)
    choices = itertools.product((False, True), (0, 2) if DEVICE.type == "cpu" else (os.cpu_count() - 2,))
    rates = {choice: sampled_rate(job, recipe, *choice) for choice in choices}
    result = {"rates": {f"{'bfloat16' if half else 'float'}, {n} loaders": rate for (half, n), rate in rates.items()}}
    if action == "train":
        bfloat16, workers = max(rates, key=rates.get)
        box, student = make_box(job, recipe, workers)
        started = time.perf_counter()
        for _ in steps(box, recipe["epochs"], bfloat16):
            pass
        result |= {"seconds": time.perf_counter() - started} | scores(job, student)
    return result


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
