"""Runs an ONNX file over a split exactly as the device's predict.py does: one image at a time."""

from pathlib import Path

import numpy as np
import torch

from kdpipe.data.images import Images
from kdpipe.device.predict import Classifier
from kdpipe.job import Array, Job


def file_logits(content: bytes, frames: Images, path: Path, job: Job, label: str) -> Array:
    model = Classifier(content, torch.get_num_threads())

    def block(start: int, stop: int) -> Array:
        return np.concatenate([model.run(frame[None], "logits") for frame in frames.pixels(slice(start, stop))])

    return job.rows(path, (len(frames), len(model.labels)), np.float32, block, label=label)
