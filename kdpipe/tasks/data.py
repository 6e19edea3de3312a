"""Stages that decode images."""

import numpy as np

from kdpipe.data import build, decode
from kdpipe.data.reading import read_source
from kdpipe.files import Json
from kdpipe.job import Job


def main(job: Job) -> Json:
    return build.build(job)


def extra(job: Job) -> Json:
    """Unlabelled images, or the teacher's own."""
    return build.build(job, held_out=job.inputs["data"])


def frames(job: Job) -> Json:
    """Validation and test images exactly as the device will prepare them, from the original files."""
    index = np.load(job.inputs["data"] / "index.npy")
    index = index[index["split"] > 0]
    positions = np.sort(index["position"])
    items = read_source(job.context["source"]).items
    height, width, channels = job.settings["shape"]
    chosen = [items[position] for position in positions]
    pixel_range = job.facts("data")["pixel_range"]
    decode.decode_all(chosen, (height, width, channels), job.settings["fit"], pixel_range, job.out / "images.npy", job)
    index["position"] = np.searchsorted(positions, index["position"])
    np.save(job.out / "index.npy", index)
    return {}
