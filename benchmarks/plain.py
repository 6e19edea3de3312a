"""A plain fine-tune in timm, without kdpipe: the yardstick of suite.py.

    python benchmarks/plain.py LIST.json RATE

LIST.json has [path, class number] pairs under "train", "val" and "test". It prints the seconds from its start to the
last step, and its answers for the other two. It uses a GPU if there is one.

The recipe is AdamW with a warm-up and a cosine decay, random crops and flips, and label smoothing. It runs channels
last in float32, which on a CPU is quicker for this network than bfloat16, whose depthwise gradients are slow.
It is scored at the larger size that timm recommends for testing, 256 px.
"""

import json
import random
import sys
import time
from pathlib import Path

import psutil
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

MODEL, EPOCHS, BATCH = "mobilenetv4_conv_small.e2400_r224_in1k", 20, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Photos(Dataset):
    def __init__(self, pairs, transform):
        self.pairs, self.transform = pairs, transform

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        path, label = self.pairs[row]
        return self.transform(Image.open(path).convert("RGB")), label


def main():
    splits, rate = json.loads(Path(sys.argv[1]).read_text()), float(sys.argv[2])
    torch.manual_seed(0)
    random.seed(0)  # timm's crops draw from it
    model = timm.create_model(MODEL, pretrained=True, num_classes=1 + max(label for _, label in splits["train"]))
    torch.nn.init.zeros_(model.get_classifier().weight)  # timm draws a few-class head far too large
    model.to(DEVICE, memory_format=torch.channels_last).train()
    config = timm.data.resolve_model_data_config(model)
    augmented = timm.data.create_transform(**config, is_training=True, scale=(0.35, 1), color_jitter=None)
    loader = DataLoader(Photos(splits["train"], augmented), BATCH, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=True)
    steps = EPOCHS * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.1, cycle_momentum=False)
    for _ in range(EPOCHS):
        for images, labels in loader:
            logits = model(images.to(DEVICE, memory_format=torch.channels_last))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels.to(DEVICE), label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    found = {"seconds": time.time() - psutil.Process().create_time()}
    model.eval()
    scoring = timm.data.create_transform(**timm.data.resolve_model_data_config(model, use_test_size=True))
    with torch.no_grad():
        for split in ("val", "test"):
            loader = DataLoader(Photos(splits[split], scoring), BATCH)
            found[split] = [answer for images, _ in loader for answer in model(images.to(DEVICE)).argmax(1).tolist()]
    print(json.dumps(found))


if __name__ == "__main__":
    main()
