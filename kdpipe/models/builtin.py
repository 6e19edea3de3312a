"""The small networks of the distillation papers."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from kdpipe.specs.catalog import CIFAR_RESNET


class LeNet5(nn.Module):
    """Other sizes are brought to the 32 x 32 that its unpadded convolutions need."""

    def __init__(self, channels: int, classes: int, size: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.shrink = [max(1, side // 32) for side in size]
        self.resize = tuple(size) != (32, 32)
        self.conv1 = nn.Conv2d(channels, widths[0], 5)
        self.conv2 = nn.Conv2d(widths[0], widths[1], 5)
        self.conv3 = nn.Conv2d(widths[1], widths[2], 5)
        self.fc1 = nn.Linear(widths[2], widths[3])
        self.fc2 = nn.Linear(widths[3], classes)

    def forward(self, x: Tensor) -> Tensor:
        if self.resize:
            x = F.interpolate(F.avg_pool2d(x, self.shrink), (32, 32), mode="bilinear")
        x = F.max_pool2d(self.conv1(x).relu(), 2)
        x = F.max_pool2d(self.conv2(x).relu(), 2)
        logits: Tensor = self.fc2(self.fc1(self.conv3(x).relu().flatten(1)).relu())
        return logits


class Mlp(nn.Module):
    def __init__(self, inputs: int, width: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, width)
        self.fc2 = nn.Linear(width, width)
        self.fc3 = nn.Linear(width, classes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(self.fc1(x.flatten(1)).relu())
        logits: Tensor = self.fc3(self.dropout(self.fc2(x).relu()))
        return logits


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != width:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return residual.add_(self.downsample(x)).relu_()


class CifarResNet(nn.Module):
    """Its keys are those of torchvision's ResNets, as in most published CIFAR weights."""

    def __init__(self, channels: int, classes: int, depth: int, widths: Sequence[int]) -> None:
        super().__init__()

        def group(inputs: int, width: int, stride: int) -> nn.Sequential:
            rest = (BasicBlock(width, width, 1) for _ in range((depth - 2) // 6 - 1))
            return nn.Sequential(BasicBlock(inputs, width, stride), *rest)

        self.conv1 = nn.Conv2d(channels, widths[0], 3, 1, 1, bias=False)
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


def build(name: str, channels: int, classes: int, size: Sequence[int]) -> nn.Module:
    if resnet := CIFAR_RESNET.fullmatch(name):
        return CifarResNet(channels, classes, int(resnet[1]), (32, 64, 128, 256) if resnet[2] else (16, 16, 32, 64))
    if name.startswith("lenet5"):
        return LeNet5(channels, classes, size, (6, 16, 120, 84) if name == "lenet5" else (3, 8, 60, 42))
    width = int(name.removeprefix("mlp_"))
    # As in Hinton's experiment, only the teacher is regularised.
    return Mlp(channels * size[0] * size[1], width, classes, dropout=0.3 if width == 1200 else 0)
