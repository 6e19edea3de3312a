"""Augmented views. A view is a pure function of (seed, view number, row), so it can be made again exactly."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from kdpipe.facts.data import Augmentation
from kdpipe.job import Array
from kdpipe.recipe.data import TINY_SIDE

_LOG_ASPECT = np.log(4 / 3)
_SMALLEST_CROP, _SMALLEST_GENTLE_CROP = 0.35, 0.85  # of the frame's area
_COLOUR_CHANGE = 0.2


PLAIN = Augmentation()


def upload(values: Array | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, since any other copy waits for the GPU to finish its work."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _uniform(seed: int, views: Array, rows: Array, count: int) -> Array:
    """`count` numbers in [0, 1) for each row, from the SplitMix64 mixing function."""
    state = np.full((1, 1), seed, np.uint64)
    for part in (views[:, None], rows[:, None], np.arange(count)[None]):
        state = (state ^ part.astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return (state >> np.uint64(11)).T / 2.0**53


class Views:
    """One view of each image in a batch, which every network renders at its own size."""

    def __init__(
        self,
        pixels: Array | Tensor,
        augmentation: Augmentation = PLAIN,
        rows: Array | None = None,
        views: Array | int = 0,
        seed: int = 0,
    ) -> None:
        self.pixels = torch.as_tensor(pixels).permute(0, 3, 1, 2)
        count, height, width, _ = pixels.shape
        rows = np.arange(count) if rows is None else rows
        views = np.broadcast_to(views, count)
        area, aspect, down, across, *colour = _uniform(seed, views, rows, 7)
        frame, place = np.array([height, width]), np.stack([down, across], 1)
        self.tiny = max(height, width) <= TINY_SIDE
        self.corner, self.extent = np.zeros((count, 2)), np.tile(frame, (count, 1)).astype(float)
        if augmentation.crop and self.tiny:
            reach = np.maximum(1, np.round(frame / 16))
            self.corner = np.floor(place * (2 * reach + 1)) - reach
        elif augmentation.crop:
            smallest = _SMALLEST_GENTLE_CROP if augmentation.gentle else _SMALLEST_CROP
            area = smallest + area * (1 - smallest)
            ratio = np.exp((2 * aspect - 1) * _LOG_ASPECT)
            self.extent = np.round(frame * np.sqrt(np.stack([area / ratio, area * ratio], 1)).clip(max=1))
            self.corner = np.floor(place * (frame - self.extent + 1))
        # Flips alternate, so that any two views in a row show both sides.
        turn = rows + views
        upside_down = (turn // 2 if augmentation.horizontal else turn) % 2 * augmentation.vertical
        self.flipped = np.stack([upside_down, turn % 2 * augmentation.horizontal], 1).astype(bool)
        self.colour = 1 + _COLOUR_CHANGE * (2 * np.array(colour, np.float32) - 1) if augmentation.colour else None

    def render(self, size: tuple[int, int], device: torch.device) -> Tensor:
        """Floats from 0 to 255, [batch, channels, height, width], channels last in memory."""
        unscaled = self.pixels.shape[2:] == size and (self.extent == size).all()
        if unscaled and not (self.corner.any() or self.flipped.any()):
            images = upload(self.pixels, device).float()
        elif unscaled and self.tiny and device.type == "cpu":
            images = self.shifted()
        elif self.tiny or device.type != "cpu":
            images = self.sampled(size, device)
        else:
            images = self.resized(size)
        if self.colour is not None:
            brightness, contrast, saturation = upload(self.colour, device)[..., None, None, None]
            images = images.mean(1, keepdim=True).lerp(images, saturation)
            images = (images.mean((1, 2, 3), keepdim=True).lerp(images, contrast) * brightness).clamp_(0, 255)
        return images.contiguous(memory_format=torch.channels_last)

    def sampled(self, size: tuple[int, int], device: torch.device) -> Tensor:
        """The whole batch in one kernel."""
        images = upload(self.pixels, device).float()
        frame = np.array(images.shape[2:])
        if (frame > 1.5 * np.array(size)).any():  # sampling alone would alias
            images = F.interpolate(images, [round(1.25 * side) for side in size], mode="bilinear", antialias=True)
        scale = self.extent / frame * np.where(self.flipped, -1, 1)
        centre = (2 * self.corner + self.extent) / frame - 1
        scales, centres = upload(np.stack([scale, centre]).astype(np.float32), device)
        steps = [(2 * torch.arange(side, device=device) + 1) / side - 1 for side in size]
        ys, xs = (steps[axis] * scales[:, axis, None] + centres[:, axis, None] for axis in (0, 1))
        grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), 3)  # type: ignore[no-untyped-call, unused-ignore]
        return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

    def shifted(self) -> Tensor:
        """For tiny images at their own size, whose pixels need only be picked, with the edges reflected."""
        count, channels, height, width = self.pixels.shape
        picks = []
        for axis, side in enumerate((height, width)):
            at = np.where(self.flipped[:, axis, None], np.arange(side)[::-1], np.arange(side))
            at = at + self.corner[:, axis, None].astype(int)
            picks.append(np.minimum(np.maximum(at, -1 - at), 2 * side - 1 - at))
        lines = (np.arange(count)[:, None] * height + picks[0]) * width
        flat = self.pixels.permute(0, 2, 3, 1).numpy().reshape(-1, channels)
        return torch.from_numpy(flat.take(lines[:, :, None] + picks[1][:, None], axis=0)).permute(0, 3, 1, 2).float()

    def resized(self, size: tuple[int, int]) -> Tensor:
        """For photos on a CPU, where the vectorised uint8 resize is several times faster than sampling."""
        batch = torch.empty(
            (len(self.pixels), self.pixels.shape[1], *size), dtype=torch.uint8, memory_format=torch.channels_last
        )
        boxes = np.concatenate([self.corner, self.corner + self.extent], 1).astype(int).tolist()
        for i, (top, left, bottom, right) in enumerate(boxes):
            window = self.pixels[i : i + 1, :, top:bottom, left:right]
            batch[i : i + 1] = F.interpolate(window, size, mode="bilinear", antialias=True)
        for axis in (0, 1):
            if self.flipped[:, axis].any():
                chosen = torch.from_numpy(np.flatnonzero(self.flipped[:, axis]))
                rows = batch.permute(0, 2, 3, 1)
                rows[chosen] = rows[chosen].flip(1 + axis)
        return batch.float()
