"""The defaults: what a spec leaves open is decided here, from the data's size and the hardware."""

from dataclasses import dataclass

from kdpipe.files import Json
from kdpipe.specs.catalog import model_kind
from kdpipe.specs.model import Spec, Training

TINY_SIDE = 64
"""Images up to this size are shifted rather than cropped, and are enlarged for pretrained networks."""
PHOTO_SIDE = 224

_CONVNEXT = "timm:convnext_tiny.fb_in22k"
_VIT = "timm:vit_base_patch16_224.augreg_in21k"
_MOBILENET_V4 = "timm:mobilenetv4_conv_small.e2400_r224_in1k"
_EFFICIENTNET = "timm:efficientnet_lite0.ra_in1k"


@dataclass(frozen=True)
class Effort:
    teacher: str
    student: str
    side: int
    teacher_flops: float
    student_flops: float
    """Forward work to spend on stored views, and on training one student."""
    most_views: int
    most_epochs: int


EFFORTS = {
    "fast": Effort(_CONVNEXT, _MOBILENET_V4, 160, 2.5e13, 2e12, 3, 15),
    "default": Effort(_CONVNEXT, _MOBILENET_V4, 224, 8e13, 1e13, 6, 30),
    "best": Effort(_VIT, _MOBILENET_V4, 224, 4e14, 4e13, 12, 60),
}
_LARGE_FLOPS = 1e9
_SPEEDS = {"cuda": 8.0, "mps": 3.0, "cpu bfloat16": 1.0, "cpu": 0.4}

# Architectures for an automatic student, with their published ImageNet top-1, and about what each size costs of it.
_CANDIDATES = {
    _EFFICIENTNET: 75.5,
    _MOBILENET_V4: 73.8,
    "timm:mobilenetv3_small_100.lamb_in1k": 67.7,
}
_SIDE_COSTS = {224: 0, 160: 4, 128: 8, 96: 15, 64: 28}
_LAST_RESORTS = ("cifar_resnet20", "cifar_resnet8", "lenet5")


def is_published(model: str) -> bool:
    return model_kind(model) in ("timm", "torchvision")


@dataclass(frozen=True)
class Recipe:
    spec: Spec
    data: Json
    hardware: Json

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.spec.effort]

    @property
    def speed(self) -> float:
        kind = self.hardware["device"]
        return _SPEEDS["cpu bfloat16" if kind == "cpu" and self.hardware["bfloat16"] else kind]

    def _usual_size(self, model: str, data: Json) -> list[int]:
        native = data["sizes"]["median"]
        tiny = max(native) <= TINY_SIDE
        if is_published(model) or model_kind(model) == "onnx":
            if tiny:
                return [self.effort.side // 64 * 32] * 2
            return [self.effort.side - (32 if self.speed < 1 else 0)] * 2
        if tiny:
            return list(native)
        return [32 if model.startswith(("lenet", "mlp")) else 64] * 2

    def student_size(self, model: str) -> list[int]:
        return self.spec.data.image_size or self._usual_size(model, self.data)

    def teacher_size(self, model: str, data: Json) -> list[int]:
        """`data` is what the teacher learns from."""
        published = is_published(model) and self.spec.teacher.origin != "trained"
        if self.spec.teacher.origin == "weights" and model.startswith(("cifar_resnet", "lenet")):
            return [32, 32] if self.spec.teacher.data or max(data["sizes"]["median"]) > 32 else data["sizes"]["median"]
        if self.spec.data.image_size and not published and model_kind(model) != "onnx":
            return self.spec.data.image_size
        if self.spec.teacher.origin == "weights" and model_kind(model) == "source":
            return list(data["shape"][:2])
        return self._usual_size(model, data)

    def candidates(self) -> list[Json]:
        """For an automatic student, the most promising first."""
        given, tiny = self.spec.data.image_size, max(self.data["sizes"]["median"]) <= TINY_SIDE
        sides = {0: 0} if given else {side: cost for side, cost in _SIDE_COSTS.items() if side <= 96 or not tiny}
        ranked = sorted(
            (cost - top1, model, side) for model, top1 in _CANDIDATES.items() for side, cost in sides.items()
        )
        small = given or (self.data["sizes"]["median"] if tiny else [32, 32])
        return [{"model": model, "size": given or [side, side]} for _, model, side in ranked] + [
            {"model": model, "size": small} for model in _LAST_RESORTS
        ]

    def schedule(self, asked: Training, flops: int, images: int, pretrained: bool, seed: int, share: float = 1) -> Json:
        """`share` scales the default length."""
        effort = self.effort
        batch_size = asked.batch_size or (32 if pretrained else 128 if images >= 10_000 else 64)
        if not asked.batch_size:
            batch_size = max(2, min(batch_size, images // 4) // (2 if flops > 4e9 else 1))
        # Networks that start from nothing need far longer; tiny ones are bound by overhead, not arithmetic.
        work = effort.student_flops * self.speed * share * (1 if pretrained else 4)
        most = effort.most_epochs * (1 if pretrained else 2) * share
        epochs = round(min(most, max(2 * share, work / (max(flops, 3e7) * images))))
        epochs = asked.epochs or max(1, epochs)
        optimizer = asked.optimizer or "muon"
        # From nothing, a short run must take long strides.
        stride = min(0.025, max(0.008, round(0.8 / (epochs * images / batch_size) ** 0.5, 3)))
        rates = {"muon": (5e-4, stride if images >= 10_000 else 0.008), "adamw": (5e-4, 4e-3), "sgd": (0.01, 0.1)}[optimizer]
        decay = 5e-4 if optimizer == "sgd" else 0.01 if pretrained else 0.05
        return {
            "epochs": epochs,
            "batch_size": batch_size,
            "optimizer": optimizer,
            "lr": asked.lr or rates[0 if pretrained else 1],
            "weight_decay": decay if asked.weight_decay is None else asked.weight_decay,
            "seed": seed,
        }

    def finetune_schedule(self, flops: int, images: int) -> Json:
        asked = self.spec.finetune or Training()
        schedule = self.schedule(asked, flops, images, True, self.spec.teacher.seed, share=0.5)
        # A large general model is easily spoilt; a small one has far to go.
        return schedule | {"lr": asked.lr or schedule["lr"] * (0.2 if flops > _LARGE_FLOPS else 4)}

    def views(self, flops: int, images: int, augmentation: Json) -> int:
        """How many views of each image the teacher can afford to see, and how many differ."""
        affordable = round(self.effort.teacher_flops * self.speed / (flops * images))
        varied = augmentation["crop"] or augmentation["colour"]
        distinct = 2 ** (augmentation["horizontal"] + augmentation["vertical"])
        most = self.effort.most_views * (2 if affordable >= 4 * self.effort.most_views else 1)
        return int(min(max(2, affordable), most if varied else distinct))

    def finetune_layers(self, teacher: Json) -> str:
        asked = self.spec.finetune
        if asked and asked.layers:
            return asked.layers
        trains = asked and any(getattr(asked, name) is not None for name in Training.model_fields)
        # Features learnt on a large, general set carry over as they are; those of a small network do not.
        general = self.spec.teacher.origin == "pretrained" or teacher["flops"] > _LARGE_FLOPS
        return "head" if general and teacher["has_head"] and not trains else "all"

    def distill_options(self) -> Json:
        distill, transferred = self.spec.distill, self.spec.teacher.origin == "pretrained"
        return {
            "temperature": distill.temperature or 4.0,
            "alpha": 0.9 if distill.alpha is None else distill.alpha,
            "features": (20.0 if transferred else 0.0) if distill.features is None else distill.features,
            "labels_overrule": transferred if distill.labels_overrule is None else distill.labels_overrule,
        }
