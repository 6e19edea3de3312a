"""An ONNX file in the place of a torch module."""

import json

import numpy as np
import torch
from torch import Tensor, nn

from kdpipe.device.predict import open_session
from kdpipe.errors import InputError


def are_probabilities(outputs: Tensor) -> bool:
    return bool(outputs.min() >= 0) and torch.allclose(outputs.sum(1), torch.ones(()), atol=1e-4)


class OnnxModel(nn.Module):
    """Takes [batch, channels, height, width] floats, whatever layout and batch size the file wants."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        try:
            self.session = open_session(content, torch.get_num_threads())
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(f"ONNX Runtime cannot load the teacher as one self-contained file: {error}") from None
        entry, *others = self.session.get_inputs()
        if others or len(entry.shape) != 4 or entry.type not in ("tensor(float)", "tensor(uint8)"):
            raise InputError("An ONNX teacher needs one input: a batch of float or uint8 images.")
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.labels: list[str] | None = json.loads(metadata["labels"]) if {"labels", "fit"} <= set(metadata) else None
        self.name, self.bytes = entry.name, entry.type == "tensor(uint8)"
        self.planar = entry.shape[1] in (1, 3)
        self.batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in entry.shape)
        self.channels, *self.size = sides if self.planar else sides[2:] + sides[:2]

    def __deepcopy__(self, memo: object) -> "OnnxModel":
        return self

    def forward(self, images: Tensor) -> Tensor:
        values = (images if self.planar else images.permute(0, 2, 3, 1)).cpu().numpy()
        values = np.ascontiguousarray(values.round().clip(0, 255).astype(np.uint8) if self.bytes else values)
        step = self.batch or len(values)
        padded = np.resize(values, (-len(values) // step * -step, *values.shape[1:])) if self.batch else values
        parts = [self.session.run(None, {self.name: part})[0] for part in np.split(padded, len(padded) // step)]
        outputs = torch.from_numpy(np.concatenate(parts)[: len(values)]).flatten(1)
        # A file that ends in a softmax gives probabilities; their logarithms serve as logits.
        if are_probabilities(outputs):
            outputs = outputs.clamp_min(1e-30).log()
        return outputs.to(images.device)
