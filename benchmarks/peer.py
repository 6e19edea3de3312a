"""kdpipe against torchdistill: ResNet-50 teaching MobileNetV3-small at 224 px, with the same loss and optimiser.

    pip install ".[benchmark]"
    python benchmarks/peer.py PHOTOS

kdpipe runs to the end from an empty store: start-up, decoding, the teacher's head and passes, validation and
checkpoints all count. torchdistill's steady rate is sampled, in float and in bfloat16, and the better one is taken.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from measure import watched

TEACHER, STUDENT, SIDE, BATCH = "resnet50.a1_in1k", "mobilenetv3_small_100.lamb_in1k", 224, 32
WARM_UP_STEPS, SAMPLED_STEPS = 2, 10


def peer_rate(photos, bfloat16):
    import timm
    import torch
    from torchdistill.core.distillation import get_distillation_box
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(SIDE, (0.35, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    data = datasets.ImageFolder(photos, transforms.Compose([*steps, normalise]))
    teacher, student = (
        timm.create_model(name, pretrained=True, num_classes=len(data.classes)).to(memory_format=torch.channels_last)
        for name in (TEACHER, STUDENT)
    )
    outputs = {
        f"{role}_module_{key}": value
        for role in ("student", "teacher")
        for key, value in (("path", "."), ("io", "output"))
    }
    loss = {"key": "KDLoss", "kwargs": outputs | {"temperature": 4, "alpha": 0.1}}
    sampler = {"class_or_func": torch.utils.data.RandomSampler}
    config = {
        "num_epochs": 1,
        "train_data_loader": {"dataset_id": "train", "sampler": sampler, "kwargs": {"batch_size": BATCH}},
        "teacher": {"forward_proc": "forward_batch_only", "requires_grad": False},
        # The layers that kdpipe leaves frozen too.
        "student": {"forward_proc": "forward_batch_only", "frozen_modules": ["conv_stem", "bn1", "blocks.0"]},
        "optimizer": {"key": "AdamW", "kwargs": {"lr": 5e-4, "fused": True}},
        "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": {"kd": {"criterion": loss, "weight": 1}}}},
    }
    box = get_distillation_box(teacher, student, {"train": data}, config, torch.device("cpu"), None, False, 1)
    box.pre_epoch_process(epoch=0)
    ends = []
    for _, (images, labels, extra) in zip(range(WARM_UP_STEPS + SAMPLED_STEPS), box.train_data_loader, strict=False):
        with torch.autocast("cpu", enabled=bfloat16):
            value = box.forward_process(images.contiguous(memory_format=torch.channels_last), labels, extra)
        box.post_forward_process(loss=value)
        ends.append(time.perf_counter())
    return SAMPLED_STEPS * BATCH / (ends[-1] - ends[WARM_UP_STEPS - 1])


def own_rate(photos, epochs):
    spec = {
        "data": {"path": str(photos.absolute()), "image_size": SIDE, "augment": True},
        "teacher": {"model": f"timm:{TEACHER}", "image_size": SIDE},
        "student": {"model": f"timm:{STUDENT}"},
        "distill": {"epochs": epochs, "batch_size": BATCH, "optimizer": "adamw", "features": 0},
        "baseline": False,
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "spec.json")).write_text(json.dumps(spec))
        output, seconds, memory = watched([sys.executable, "-m", "kdpipe", "run", path, "--until=evaluate", "--json"])
        result = json.loads(output)
        assert result["status"] == "ok", result["error"]
        scores = json.loads(next(path.parent.glob(".kdpipe/stages/evaluate-*/facts.json")).read_bytes())["scores"]
    rate = epochs * result["images"]["train"] / seconds
    accuracy = ", ".join(f"{role} {score['top1']:.1%}" for role, score in scores.items())
    print(f"kdpipe: {rate:.1f} images/s, {seconds:.0f} s, {memory:.2f} GB; {result['recipe']['targets']}; {accuracy}")
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--peer", choices=["float", "bfloat16"], help="only sample the peer")
    arguments = parser.parse_args()
    if arguments.peer:
        print(peer_rate(arguments.photos, arguments.peer == "bfloat16"))
        return
    rates = []
    for precision in ("float", "bfloat16"):
        output, _, memory = watched([sys.executable, __file__, arguments.photos, "--peer", precision])
        rates.append(float(output))
        print(f"torchdistill, {precision}, sampled: {rates[-1]:.1f} images/s, {memory:.2f} GB", flush=True)
    print(f"ratio: {own_rate(arguments.photos, arguments.epochs) / max(rates):.1f}x")


if __name__ == "__main__":
    main()
