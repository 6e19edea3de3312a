"""A model together with its own input size and normalisation."""

import copy

import torch
from torch import Tensor, nn

from kdpipe.facts.models import Blueprint
from kdpipe.labels import label_kind
from kdpipe.models.outputs import logits_in


class Network(nn.Module):
    """Takes grey or colour images as floats from 0 to 255, and returns logits."""

    scale: Tensor
    shift: Tensor
    luma: Tensor

    def __init__(self, body: nn.Module, blueprint: Blueprint) -> None:
        super().__init__()
        self.body, self.blueprint = body, blueprint
        self.label_kind = label_kind(blueprint.label_kind)
        self.size = (blueprint.size[0], blueprint.size[1])
        mean, std = (torch.tensor(values, dtype=torch.float32) for values in (blueprint.mean, blueprint.std))
        if blueprint.bgr:
            mean, std = mean.flip(0), std.flip(0)
        if blueprint.channels == 1:
            mean, std = mean.mean(), std.mean()
        # A whole row wide: with channels last, broadcasting three values would take longer than a small int8 model.
        row = torch.ones(1, blueprint.channels, 1, self.size[1]).contiguous(memory_format=torch.channels_last)
        self.register_buffer("scale", row / (255 * std).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("shift", row * (-mean / std).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("luma", torch.tensor([0.299, 0.587, 0.114]).view(1, 3, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        if self.blueprint.channels == 1 and images.shape[1] == 3:
            images = (images * self.luma).sum(1, keepdim=True)
        images = images * self.scale + self.shift  # broadcasting turns grey into colour
        images = images.flip(1) if self.blueprint.bgr else images
        return images if self.blueprint.channels_last else images.contiguous()

    def use_channels_last(self) -> "Network":
        for parameter in self.parameters():
            if parameter.ndim == 4 and self.blueprint.channels_last:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_in(self.body(self.normalise(images)))

    def logits_in(self, result: object) -> Tensor:
        """`result` is what the body returned."""
        return (
            result if isinstance(result, Tensor) else logits_in(result, self.blueprint.output, self.blueprint.classes)
        )

    def example(self, count: int = 2) -> Tensor:
        noise = torch.rand(count, self.blueprint.channels, *self.size, generator=torch.Generator().manual_seed(0))
        return (255 * noise).to(self.scale.device)

    def head_name(self) -> str | None:
        """The linear layer whose output is the logits, if there is one."""
        outputs: dict[str, Tensor] = {}
        hooks = [
            module.register_forward_hook(lambda _, __, output, name=name: outputs.__setitem__(name, output))
            for name, module in self.body.named_modules()
            if isinstance(module, nn.Linear) and module.bias is not None
        ]
        with torch.no_grad():
            logits = self.eval()(self.example(1))
        for hook in hooks:
            hook.remove()
        return next((name for name, output in outputs.items() if output is logits and name), None)

    def head(self) -> nn.Linear | None:
        name = self.head_name()
        head = self.body.get_submodule(name) if name else None
        return head if isinstance(head, nn.Linear) else None

    @torch.no_grad()
    def trunk(self) -> "Network":
        """A frozen copy that stops before the head."""
        trunk = copy.deepcopy(self).eval().requires_grad_(False)
        if name := self.head_name():
            trunk.body.set_submodule(name, nn.Identity())
        return trunk
