"""The small networks of the distillation papers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.facts.models import Blueprint
from kdpipe.job import Job
from kdpipe.specs.catalog import Builtin, builtin


def _further_layers(width: int, count: int) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(width, width) for _ in range(count))


class LeNet5(nn.Module):
    """Other sizes are brought to the 32 x 32 that its unpadded convolutions need."""

    def __init__(self, shape: Builtin, channels: int, classes: int, size: Sequence[int]) -> None:
        super().__init__()
        widths, window = shape.widths, (shape.kernel, 1, (shape.kernel - 5) // 2)
        self.shrink = [max(1, side // 32) for side in size]
        self.resize = tuple(size) != (32, 32)
        self.conv1 = nn.Conv2d(channels, widths[0], *window)
        self.conv2 = nn.Conv2d(widths[0], widths[1], *window)
        self.conv3 = nn.Conv2d(widths[1], widths[2], 5)
        self.fc1 = nn.Linear(widths[2], widths[3])
        self.further = _further_layers(widths[3], shape.depth - 1)
        self.fc2 = nn.Linear(widths[3], classes)

    def forward(self, x: Tensor) -> Tensor:
        if self.resize:
            x = F.interpolate(F.avg_pool2d(x, self.shrink), (32, 32), mode="bilinear")
        x = F.max_pool2d(self.conv1(x).relu(), 2)
        x = F.max_pool2d(self.conv2(x).relu(), 2)
        x = self.conv3(x).relu().flatten(1)
        for layer in (self.fc1, *self.further):
            x = layer(x).relu()
        logits: Tensor = self.fc2(x)
        return logits


class Mlp(nn.Module):
    def __init__(self, shape: Builtin, channels: int, classes: int, size: Sequence[int]) -> None:
        super().__init__()
        (width,) = shape.widths
        self.fc1 = nn.Linear(channels * size[0] * size[1], width)
        self.fc2 = nn.Linear(width, width)
        self.further = _further_layers(width, shape.depth - 2)
        self.fc3 = nn.Linear(width, classes)
        # As in Hinton's experiment, only the teacher is regularised.
        self.dropout = nn.Dropout(0.3 if width >= 1200 else 0)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for layer in (self.fc1, self.fc2, *self.further):
            x = self.dropout(layer(x).relu())
        logits: Tensor = self.fc3(x)
        return logits


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, kernel: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, kernel, 1, kernel // 2, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != width:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        output: Tensor = self.relu(residual.add_(self.downsample(x)))
        return output


class CifarResNet(nn.Module):
    """Its keys are those of torchvision's ResNets, as in most published CIFAR weights."""

    def __init__(self, shape: Builtin, channels: int, classes: int, size: Sequence[int]) -> None:
        super().__init__()
        widths, kernel = shape.widths, shape.kernel

        def group(inputs: int, width: int, stride: int) -> nn.Sequential:
            rest = (BasicBlock(width, width, 1, kernel) for _ in range(shape.depth - 1))
            return nn.Sequential(BasicBlock(inputs, width, stride, kernel), *rest)

        self.conv1 = nn.Conv2d(channels, widths[0], kernel, 1, kernel // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.relu = nn.ReLU(inplace=True)
        self.layer1 = group(widths[0], widths[1], 1)
        self.layer2 = group(widths[1], widths[2], 2)
        self.layer3 = group(widths[2], widths[3], 2)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(widths[3], classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.relu(self.bn1(self.conv1(x))))))
        logits: Tensor = self.fc(self.pool(x).flatten(1))
        return logits


class ProjectionNet(nn.Module):
    """A small classifier on fixed hash bits of the pixels (Ravi, 2017, arXiv 1708.00630).

    Planes and pixels are whole numbers, so that every runtime sums them exactly and finds the same bits.
    """

    planes: Tensor

    def __init__(self, shape: Builtin, channels: int, classes: int, size: Sequence[int]) -> None:
        super().__init__()
        bits, width = shape.widths
        self.shrink = [-(-side // 32) for side in size]
        normal = torch.randn(bits, channels * (size[0] // self.shrink[0]) * (size[1] // self.shrink[1]))
        self.register_buffer("planes", (7 * normal / normal.abs().amax(1, keepdim=True)).round())
        self.hidden = nn.Sequential(nn.Linear(bits, width), nn.ReLU()) if width else nn.Identity()
        self.fc = nn.Linear(width or bits, classes)

    def bits(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            sums = F.avg_pool2d((16 * x).round(), self.shrink) * (self.shrink[0] * self.shrink[1])
            return (F.linear(sums.round().flatten(1), self.planes) > 0).float()

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.hidden(2 * self.bits(x) - 1))
        return logits


def build(blueprint: Blueprint, job: Job, pretrained: bool) -> nn.Module:
    shape = builtin(blueprint.model)
    assert shape
    families = {"lenet": LeNet5, "mlp": Mlp, "resnet": CifarResNet, "projection": ProjectionNet}
    return families[shape.family](shape, blueprint.channels, blueprint.classes, blueprint.size)
