"""Finds a model's inner layers by module path, and pairs a teacher's with a student's."""

import contextlib
from collections import Counter
from functools import partial
from itertools import pairwise
from math import isqrt

import torch
from torch import Tensor, nn

from kdpipe.errors import InputError, bullets, did_you_mean
from kdpipe.facts.models import Layer, Pairing
from kdpipe.models.network import Network


def as_map(output: Tensor, network: Network) -> Tensor:
    """Any layer's output as [batch, channels, height, width]. A transformer's class tokens are dropped."""
    if output.ndim == 3:
        side = isqrt(output.shape[1])
        return output[:, -side * side :].transpose(1, 2).reshape(len(output), -1, side, side)
    if (
        output.ndim == 4
        and network.size[0] == network.size[1]
        and output.shape[1] == output.shape[2] != output.shape[3]
    ):  # as in Swin
        return output.permute(0, 3, 1, 2)
    return output[..., None, None] if output.ndim == 2 else output


def trace(network: Network) -> list[Layer]:
    """Every module that runs exactly once, in the order in which they finish."""
    layers: list[Layer] = []
    last_relu: tuple[str, object] = ("", None)

    def see(name: str, module: nn.Module, inputs: object, output: object) -> None:
        nonlocal last_relu
        if isinstance(module, nn.ReLU):
            last_relu = name, output
        if isinstance(output, Tensor) and 2 <= output.ndim <= 4 and len(output) == 2:
            shape = list(as_map(output, network).shape[1:])
            layers.append(Layer(name, shape, bool(output.min() >= 0), last_relu[0] if last_relu[1] is output else ""))

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name, module in list(network.body.named_modules())[1:]:
            hooks.enter_context(module.register_forward_hook(partial(see, name)))
        network.eval()(network.example(2))
    runs = Counter(layer.name for layer in layers)
    return [layer for layer in layers if runs[layer.name] == 1]


def stage_ends(network: Network) -> list[Layer]:
    """The stem's output, then the last map of each resolution; for a model of one resolution, evenly spaced blocks."""
    layers = trace(network)
    maps = [layer for layer in layers if layer.shape[1] * layer.shape[2] > 1] or layers[:-1]
    # A block that halves the resolution may begin with layers at the old one, which are no stage's end.
    halving = tuple(f"{layer.name}." for layer in maps if _halves(network, layer, maps))
    outer = [layer for layer in maps if not layer.name.startswith(halving)]
    ends = list({tuple(layer.shape[1:]): layer for layer in outer}.values())
    if len(ends) < 2:
        outermost = [layer for layer in maps if layer.name.count(".") <= 1]
        blocks = [layer for layer in outermost if layer.name.rpartition(".")[2].isdigit()] or outermost
        return list({(b := blocks[(len(blocks) - 1) * i // 3]).name: b for i in range(4)}.values()) if blocks else maps
    first = [layer for layer in outer if layer.shape[1:] == ends[0].shape[1:]]
    stem = next((a for a, b in pairwise(first) if "." in b.name and "." not in a.name), None)
    return [stem, *ends] if stem and len(ends) <= 3 and stem != ends[0] else ends


def _halves(network: Network, block: Layer, maps: list[Layer]) -> bool:
    inner = {layer.shape[1] for layer in maps if layer.name.startswith(f"{block.name}.")}
    return len(inner) == 2 and not isinstance(network.body.get_submodule(block.name), nn.Sequential)


def freeze_until(network: Network, last_frozen: Layer) -> None:
    """Freezes a layer and everything that runs before it."""
    layers = trace(network)
    names = [layer.name for layer in layers]
    for name in names[: names.index(last_frozen.name) + 1]:
        network.body.get_submodule(name).requires_grad_(False)
    for parameter in network.body.parameters(recurse=False):  # a transformer's tokens and positions
        parameter.requires_grad_(False)


def freeze_stem(network: Network) -> None:
    """Pretrained edge and colour filters need no training, and their large maps cost a third of a step."""
    _freeze_to_stride(network, stage_ends(network)[:-2], 4)


def freeze_lower(network: Network) -> None:
    """Leaves only the last stage to learn, under the batch-norm statistics of pretraining."""
    _freeze_to_stride(network, stage_ends(network)[:-1], 16)
    for module in network.modules():
        if hasattr(module, "running_mean"):
            module.requires_grad_(False)


def _freeze_to_stride(network: Network, ends: list[Layer], stride: int) -> None:
    if early := [layer for layer in ends if stride * layer.shape[1] > network.size[0] - stride]:
        freeze_until(network, early[-1])


def before_last_blocks(network: Network, count: int = 2) -> Layer:
    layers = trace(network)
    names = [layer.name for layer in layers]
    blocks = [
        name for name in names if name.rpartition(".")[2].isdigit() and any(network.body.get_submodule(name).children())
    ]
    innermost = [name for name in blocks if not any(other.startswith(f"{name}.") for other in blocks)]
    if len(innermost) <= count:
        raise InputError('finetune.layers: this teacher is not made of repeated blocks. Use "head" or "all".')
    return layers[names.index(innermost[-count - 1])]


def pair(teacher: Network, student: Network, pairing: Pairing) -> list[tuple[Layer, Layer]]:
    """The layers that are asked for, or else the middle stage of each network, or its last few."""
    block, method, least = pairing.block, pairing.method, pairing.least
    teacher_names, student_names = pairing.teacher_layers, pairing.student_layers
    traces = {"teacher": trace(teacher), "student": trace(student)}
    asked = {"teacher": teacher_names, "student": student_names}
    problems = [
        bullets(
            f'{block}.{role}_layers: the {role} has no layer "{name}" that runs once.'
            f"{did_you_mean(name, (layer.name for layer in layers))} Its layers are:",
            (f"{layer.name}  {' x '.join(map(str, layer.shape))}" for layer in layers),
        )
        for role, layers in traces.items()
        for name in [name for name in asked[role] or [] if name not in {layer.name for layer in layers}][:1]
    ]
    if problems:
        raise InputError("\n".join(problems))
    ends = {"teacher": stage_ends(teacher), "student": stage_ends(student)}
    count = len(teacher_names or student_names or []) or (1 if pairing.middle else min(4, *map(len, ends.values())))
    chosen = []
    for role, layers in traces.items():
        usable = ends[role][:-1] if pairing.middle and len(ends[role]) > count else ends[role]
        by_name = {layer.name: layer for layer in layers}
        chosen.append([by_name[name] for name in asked[role] or []] or usable[-count:])
    if len(chosen[0]) != len(chosen[1]) or len(chosen[0]) < least:
        raise InputError(f"{block}: {method} needs teacher_layers and student_layers of one length, at least {least}.")
    pairs = list(zip(*chosen, strict=True))
    if pairing.spatial:
        pairs = [both for both in pairs if all(layer.shape[1] * layer.shape[2] > 1 for layer in both)]
        if not pairs:
            raise InputError(f"{block}: {method} compares feature maps, and these layers give plain vectors.")
    return pairs
