"""Checks and scores a written file in its own runtime."""

from pathlib import Path

import numpy as np
import torch

from kdpipe.data.images import Images
from kdpipe.errors import KdpipeError
from kdpipe.export.formats import Format
from kdpipe.export.onnx_file import require_close, runtime_errors
from kdpipe.facts.delivery import FileFacts
from kdpipe.facts.models import Blueprint
from kdpipe.job import Array, Job
from kdpipe.labels import label_kind
from kdpipe.models.network import Network
from kdpipe.specs.catalog import architecture


def check_parity(form: Format, content: bytes, network: Network, frames: Array) -> float:
    """The largest difference from PyTorch's logits, with the frames given alone and all at once."""
    if form.tolerance is None:
        return 0.0
    with torch.no_grad():
        expected = network.eval()(torch.from_numpy(frames).permute(0, 3, 1, 2).float()).numpy()
    with runtime_errors():
        model = form.load(content, 0)
        alone = np.concatenate([model.run(frame[None], "logits") for frame in frames])
        return max(require_close(logits, expected, form.tolerance) for logits in (alone, model.run(frames, "logits")))


def keep(
    job: Job,
    name: str,
    form: Format,
    content: bytes,
    blueprint: Blueprint,
    frames: Path,
    known: dict[str, Array],
) -> FileFacts:
    """Saves a file, and scores it exactly as a device runs it: one image at a time.

    `frames` is the held-out images' stage. `known` has logits for the splits that the student has learnt from.
    """
    val, test = (Images(frames, split) for split in ("val", "test"))
    (job.out / f"{name}{form.suffix}").write_bytes(content)
    model, kind = form.load(content, torch.get_num_threads()), label_kind(blueprint.label_kind)

    def logits(split: str, images: Images) -> Array:
        def block(start: int, stop: int) -> Array:
            if split in known:
                return known[split][start:stop]
            return np.concatenate([model.run(frame[None], "logits") for frame in images.pixels(slice(start, stop))])

        shape = (len(images), blueprint.classes)
        found = job.rows(job.out / f"{name}-{split}.npy", shape, np.float32, block, label=f"scoring {name}")
        if not np.isfinite(found).all():
            raise KdpipeError(f"The {name} file gives NaN or infinite outputs.")
        return found

    return FileFacts(
        val=kind.scores(logits("val", val), val.labels, in_full=True),
        **vars(kind.scores(logits("test", test), test.labels, in_full=True)),
        size_mb=len(content) / 1e6,
        architecture=architecture(blueprint.model, blueprint.size, name),
        suffix=form.suffix,
    )
