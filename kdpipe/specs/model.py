"""The spec, as typed and frozen models. A setting left at None is chosen by the recipe."""

from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from kdpipe import limits
from kdpipe.specs.catalog import is_published, model_kind
from kdpipe.specs.data import Data
from kdpipe.specs.fields import (
    Block,
    Count,
    ExistingFile,
    ExistingPath,
    Layers,
    Positive,
    Seed,
    Share,
    Size,
    either,
    one_of,
    per_channel,
    run_name,
    teacher_name,
    trainable_model,
)
from kdpipe.specs.methods import INIT_METHODS, METHODS, ON_LABELS, SETTINGS, USER_METHOD, MethodEntry


class Training(Block):
    epochs: Count | None = None
    """Passes over the training images."""
    batch_size: Annotated[int, Field(ge=2, le=100_000)] | None = None
    """Images a step."""
    optimizer: Literal["muon", "adamw", "sgd"] | None = None
    """muon uses Muon for hidden weight matrices and AdamW for the rest."""
    lr: Positive | None = None
    """The peak learning rate, reached after a warm-up and then decayed linearly to zero."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """Weight decay, on matrices and kernels only."""


class Teacher(Training):
    """The large model. It has one origin: epochs, pretrained or weights."""

    model: Annotated[str, AfterValidator(teacher_name)] | None = None
    """A built-in name, timm:NAME, torchvision:NAME, hf:NAME, FILE.py:FUNCTION, FILE.onnx, or a model's folder."""
    pretrained: bool | None = None
    """Download the model's published weights. The default for timm and torchvision models."""
    weights: ExistingFile | None = None
    """A state dict, saved by torch.save or as safetensors."""
    weights_key: Annotated[str, Field(min_length=1)] | None = None
    """Which network of a checkpoint that holds several, as a dotted path such as state_dict.teacher."""
    output: Annotated[str | Annotated[int, Field(ge=0)], either("Give a name, or a position from 0.")] | None = None
    """Which of several outputs holds the class scores: its name, or its position counting from 0."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """The order in which the model takes colours. mean and std are in that order too."""
    data: ExistingPath | None = None
    """Train the teacher on these images rather than on data.path."""
    classes: Annotated[list[str], Field(min_length=2, max_length=100_000)] | None = None
    """The names of the model's outputs, in order."""
    mean: Annotated[list[float], Field(min_length=1, max_length=3), per_channel] | None = None
    """Subtracted from each channel, on a scale of 0 to 1."""
    std: Annotated[list[Positive], Field(min_length=1, max_length=3), per_channel] | None = None
    """What each channel is then divided by."""
    image_size: Size | None = None
    """The teacher's own input size."""
    seed: Seed = 0
    """Seeds the teacher's training and fine-tuning, so that students of every seed share one teacher."""
    check: bool = True
    """Stop if the teacher scores near chance on validation images."""

    @property
    def has_layers(self) -> bool:
        return not self.model or model_kind(self.model).has_layers

    @property
    def _brings_weights(self) -> bool:
        return bool(self.model and model_kind(self.model).teacher_source)

    @property
    def source(self) -> str:
        """Its module in kdpipe.teachers."""
        return (self.model and model_kind(self.model).teacher_source) or self.origin

    @property
    def origin(self) -> Literal["weights", "pretrained", "trained"]:
        if self.model and self._brings_weights:
            return "pretrained" if is_published(self.model) else "weights"
        if self.weights:
            return "weights"
        published = (not self.model or is_published(self.model)) and not self.epochs and not self.data
        return "pretrained" if (published if self.pretrained is None else self.pretrained) else "trained"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        origins = [name for name in ("epochs", "pretrained", "weights") if getattr(self, name)]
        if self.source == "hub" and (self.epochs or self.weights or self.pretrained is False):
            raise ValueError("A Hugging Face model comes with its weights. To adapt it, use finetune.")
        if self.source != "hub" and len(origins) + self._brings_weights > 1:
            raise ValueError("Give one origin: epochs, pretrained, weights or an ONNX file. To adapt it, use finetune.")
        if self.pretrained and self.model and not is_published(self.model):
            raise ValueError("Only timm: and torchvision: models can be pretrained.")
        if not self.model and self.origin != "pretrained":
            raise ValueError("Name the teacher's model.")
        unused = [name for name in (*Training.model_fields, "data") if getattr(self, name) is not None]
        if self.origin != "trained" and unused:
            raise ValueError(f"{', '.join(unused)}: only for a teacher that is trained here. Use finetune to adapt it.")
        if self.classes and not (self.weights or self._brings_weights):
            raise ValueError("classes: only for a teacher that has classes of its own. Did you mean data.classes?")
        if self.weights_key and not self.weights:
            raise ValueError("weights_key: only with weights.")
        if self.origin != "weights" and self.channel_order:
            raise ValueError("channel_order: only for weights or an ONNX file.")
        if (self.mean is None) != (self.std is None) or 2 in (len(self.mean or []), len(self.std or [])):
            raise ValueError("Give mean and std together, each with one or three values.")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes holds a name twice.")
        return self


class Finetune(Training):
    """Adapts the teacher to the data's classes."""

    layers: Literal["head", "last", "all"] | None = None
    """head fits a new last layer in closed form; last also trains the last blocks; all trains everything."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.layers == "head" and any(getattr(self, name) is not None for name in Training.model_fields):
            raise ValueError('A head is fitted in closed form, without epochs or rates. Use layers "last" or "all".')
        return self


class Student(Block):
    """The small model that is delivered."""

    model: (
        Annotated[str, AfterValidator(lambda name, info: name if name == "auto" else trainable_model(name, info))]
        | None
    ) = None
    """A built-in name, timm:NAME, torchvision:NAME, FILE.py:FUNCTION, or auto to fit the gates."""
    pretrained: bool | None = None
    """Start from published weights. The default for timm and torchvision models."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.pretrained and self.model and self.model != "auto" and not is_published(self.model):
            raise ValueError("Only timm: and torchvision: models can be pretrained.")
        return self


class Paired(Training):
    teacher_layers: Layers | None = None
    """Module paths in the teacher, shallow to deep, for a method that compares feature maps."""
    student_layers: Layers | None = None
    """As many module paths in the student."""


class Init(Paired):
    """Stage one: the student learns the teacher's inner features, or is grown from it."""

    method: Annotated[str, one_of(INIT_METHODS), Field(examples=list(INIT_METHODS))] = "hint"
    """hint (FitNets), fsp, net2net or morphism."""

    @property
    def entry(self) -> MethodEntry:
        return INIT_METHODS[self.method]

    @property
    def grows(self) -> bool:
        return self.entry.needs == "network"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.grows and (unused := sorted(self.model_fields_set - {"method"})):
            raise ValueError(f"{', '.join(unused)}: {self.method} trains nothing. Its size is student.model's.")
        return self


class _UserSettings(Block):
    settings: dict[str, Any] = {}
    """For a method of your own."""


def _setting_fields() -> dict[str, Any]:
    users = {name: ", ".join(key for key, info in METHODS.items() if name in info.settings) for name in SETTINGS}
    return {
        name: (setting.kind | None, Field(None, description=f"{setting.description} For {users[name]}."))
        for name, setting in SETTINGS.items()
    }


if TYPE_CHECKING:
    MethodSettings = _UserSettings
else:
    MethodSettings = create_model("MethodSettings", __base__=_UserSettings, **_setting_fields())
MethodName = Annotated[str, one_of(METHODS, users=True)]
_weight_alone = BeforeValidator(
    lambda value: value if isinstance(value, dict) else {"weight": value}, json_schema_input_type=float | MethodSettings
)


class Distill(MethodSettings, Paired):
    """How the student is trained."""

    method: Annotated[MethodName, Field(examples=list(METHODS))] = "kd"
    """A name from `kdpipe methods`, or FILE.py:CLASS."""
    add: dict[MethodName, Annotated[MethodSettings, _weight_alone]] = {}
    """Further methods whose losses are added, each with its weight or its settings."""
    views: (
        Annotated[
            Annotated[int, Field(ge=1, le=256)] | Literal["live"], either('Give a number from 1 to 256, or "live".')
        ]
        | None
    ) = None
    """How many views of each image the teacher's outputs are stored for; live runs it at every step."""
    view_average: Share = 0.0
    """How far each stored view's logits are drawn towards the mean of the image's views."""
    weight_average: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Deliver the mean of the weights over this last share of the steps."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.add:
            if name == self.method:
                raise ValueError(f"add: {name} is the main method already.")
            if name in METHODS and METHODS[name].why_not_added:
                raise ValueError(f"add: {name} can only be the main method, since {METHODS[name].why_not_added}.")
        return self


class Export(Block):
    """The delivered file."""

    int8: Annotated[bool | Literal["auto"], either('Give true, false or "auto".')] = "auto"
    """auto delivers int8 when it is accurate enough, and faster or needed for the size gate."""
    max_int8_loss: Share = 0.01
    """The validation accuracy that int8 may lose: 0.01 is one point."""
    fp16: bool = False
    """Deliver half-precision weights and arithmetic, for accelerators that want them."""
    opset: Annotated[int, Field(ge=13, le=20)] = 17
    """The ONNX operator set. Up to 19 loads on ONNX Runtime 1.15."""
    input: Literal["uint8_nhwc", "float_nchw"] = "uint8_nhwc"
    """The input's type and layout. Values run from 0 to 255 in both."""
    batch: Annotated[int, Field(ge=1, le=1024)] | None = None
    """A fixed batch size, in place of any."""
    device_timings: ExistingFile | None = None
    """The file written by `predict.py --benchmark` on the device. Its figures replace this machine's."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.fp16 and self.int8 is True:
            raise ValueError("Choose fp16 or int8, not both.")
        return self


class Gates(Block):
    """What the delivered file must achieve. A miss gives exit status 3."""

    min_accuracy: Share | None = None
    """Top-1 accuracy on the test split, from 0 to 1."""
    min_recall: (
        Annotated[Share | dict[str, Share], either("Give a number from 0 to 1, or such numbers by class name.")] | None
    ) = None
    """Recall on the test split, of every class or by class name."""
    max_latency_ms: Positive | None = None
    """The median for one image on one thread."""
    max_size_mb: Positive | None = None
    """The file's size, in millions of bytes."""


class Sweepable(Block):
    name: Annotated[str, AfterValidator(run_name)] = "run"
    """Names the output folder. Defaults to the spec file's stem."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = None
    """Lists of values by dotted path. Every combination is run."""


class Spec(Sweepable):
    """A kdpipe run. Paths are relative to the spec file."""

    schema_file: str | None = Field(None, alias="$schema")
    """For editors; kdpipe ignores it."""
    seed: Seed = 0
    """Seeds the student and the baseline. Splits and the teacher do not move with it."""
    effort: Literal["fast", "default", "best"] = "default"
    """How much time the defaults spend."""
    data: Data = Data()
    teacher: Teacher | list[Teacher] = Teacher()
    """A list is an ensemble."""
    finetune: Finetune | Literal[False] | None = None
    """Runs by default when the teacher's classes are not the data's; false forbids it."""
    student: Student = Student()
    init: Init | None = None
    """Stage one. By default, only a deep student without pretrained weights has one."""
    distill: Distill = Distill()
    baseline: bool = True
    """Also train the same student on labels alone."""
    export: Export = Export()
    gates: Gates = Gates()

    @field_validator("finetune", mode="plain", json_schema_input_type=Finetune | bool | None)
    @classmethod
    def _finetune(cls, value: Any) -> Finetune | Literal[False] | None:
        return value if value is False or value is None else Finetune.model_validate({} if value is True else value)

    @field_validator("teacher", mode="plain", json_schema_input_type=Teacher | list[Teacher])
    @classmethod
    def _teacher(cls, value: Any, info: ValidationInfo) -> Teacher | list[Teacher]:
        if isinstance(value, list):
            return _ensemble().validate_python(value, context=info.context)
        return Teacher.model_validate(value, context=info.context)

    @property
    def teachers(self) -> list[Teacher]:
        return self.teacher if isinstance(self.teacher, list) else [self.teacher]

    @property
    def method(self) -> str:
        if "method" in self.distill.model_fields_set:
            return self.distill.method
        if not (self.data.path or self.data.unlabeled) and self.teachers[0].weights:
            return "data_free"
        # A grown student goes on with the labels, as in the papers: it knows all that its teacher does.
        return ON_LABELS if self.init and self.init.grows else self.distill.method

    @property
    def entry(self) -> MethodEntry:
        return METHODS.get(self.method, USER_METHOD)

    @property
    def leaves_method_open(self) -> bool:
        """Whether the recipe chooses how the student learns."""
        named = "method" in self.distill.model_fields_set or self.distill.add or self.init
        return not (named or self.is_data_free)

    @property
    def leaves_teacher_open(self) -> bool:
        return self.teacher == Teacher() and self.finetune is None

    @property
    def is_data_free(self) -> bool:
        return self.entry.needs == "no data"

    @property
    def labels_are_optional(self) -> bool:
        """Whether the classes come from the spec or the teacher, and not from the labels."""
        return bool(self.data.classes or not self.data.path) and not self.is_data_free

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.student.model == "auto" and not (self.gates.max_latency_ms or self.gates.max_size_mb):
            raise ValueError('student.model "auto" needs gates.max_latency_ms or gates.max_size_mb.')
        if any(not each.has_layers for each in self.teachers) and (self.init or self.finetune):
            raise ValueError("An ONNX teacher gives outputs only, so init and finetune cannot use it.")
        if any(each in self.teachers[:number] for number, each in enumerate(self.teachers)):
            raise ValueError("Two of the teachers are the same. Give each its own model or seed.")
        if not (self.data.path or self.data.unlabeled or self.is_data_free):
            raise ValueError(
                "data.path: This key or data.unlabeled is required, except for data_free and dafl with teacher.weights."
            )
        if self.labels_are_optional and not (self.data.classes or self.teachers[0].model):
            raise ValueError(
                "data.unlabeled: without data.path, nothing says what the classes are. Name them in data.classes, or "
                "give a teacher that has classes."
            )
        if self.distill.add and self.is_data_free:
            raise ValueError(f"distill.add: {self.method} takes no other losses, since it has no images or labels.")
        return self


@cache
def _ensemble() -> TypeAdapter[list[Teacher]]:
    return TypeAdapter(Annotated[list[Teacher], Field(min_length=1, max_length=limits.TEACHERS)])
