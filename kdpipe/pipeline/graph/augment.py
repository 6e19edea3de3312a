"""Which augmentations are used: as the spec says or, where it is silent, as validation images show."""

from kdpipe.pipeline.graph.state import Graph
from kdpipe.pipeline.stage import Stage
from kdpipe.specs.model import Training
from kdpipe.specs.recipe import FEW_CLASSES, is_unbalanced

_WORDS = {"crop": "crops", "horizontal": "horizontal flips", "vertical": "vertical flips", "colour": "colour"}
_SCRATCH_SIDE, _SCRATCH_FLOPS_A_PIXEL = 48, 25_000


def decide(graph: Graph) -> None:
    asked = graph.spec.data.augment
    stated = {
        "crop": asked.crop,
        "horizontal": None if asked.flips is None else asked.flips in (True, "horizontal", "both"),
        "vertical": asked.flips in ("vertical", "both"),
        "colour": asked.colour,
    }
    counts = graph.facts["data"]["counts"]["train"]
    # A rare class differs by a small detail if crops harm it. Turning crops off does not say whether they would.
    may_have_rare_detail = not asked.crop and len(counts) <= FEW_CLASSES and is_unbalanced(counts)
    # Later keys hold only what the probe decides, so students whose probes agree share a teacher.
    evidence = graph.settle(_probe(graph)) if None in stated.values() or may_have_rare_detail else {}
    used = graph.augmentation = {name: evidence[name]["safe"] if on is None else on for name, on in stated.items()}
    graph.recipe["augment"] = ", ".join(_WORDS[name] for name in used if used[name]) or "none"
    if refused := [_WORDS[name] for name in used if stated[name] is None and not used[name]]:
        why = "a quick model could not show them to be safe" if evidence["blind"] else "they can change the label"
        graph.recipe["augment"] += f" (no {' or '.join(refused)}: {why}, judging by validation images)"
    graph.rare_detail = may_have_rare_detail and not evidence["crop"]["safe"]
    if graph.rare_detail:
        graph.recipe["augment"] += "; without a teacher, the commonest class shows through each image"


def _probe(graph: Graph) -> Stage:
    """A few seconds of training: of the student if it is pretrained, or else of a small ResNet."""
    student, data, pretrained = graph.about("student"), graph.facts["data"], graph.pretrained_student
    blueprint, flops, images = student["blueprint"], student["flops"], 800
    if not pretrained:
        size = [min(side, _SCRATCH_SIDE) for side in data["shape"][:2]]
        blueprint = {"model": "cifar_resnet8", "classes": len(data["classes"]), "channels": data["shape"][2]}
        blueprint |= {"size": size, "mean": data["mean"], "std": data["std"]}
        flops, images = _SCRATCH_FLOPS_A_PIXEL * size[0] * size[1], 2000
    used = min(images, graph.images["train"])
    asked = Training(epochs=min(8, round(2 * images / used)), batch_size=max(2, min(32, used // 4)))
    settings = {"blueprint": blueprint, "pretrained": pretrained, "flops": flops, "images": used}
    settings["schedule"] = graph.defaults.schedule(
        asked, {"flops": flops, "convolutional": True}, used, pretrained, seed=0
    )
    return Stage("augment", "augment:weigh", settings, graph.named("data"))
