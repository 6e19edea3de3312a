"""The default recipe, with small stand-ins for its published models. The overrides only make a run short."""

import csv
import json

import numpy as np
import pytest
from helpers import CLASSES, built, facts_of, job_of, photos, picture, ran, save
from pinned_runs import small_session
from safetensors.numpy import load_file
from small_hub import SECOND_TEACHER, STUDENT, TEACHER, weights_file

import kdpipe
from kdpipe.finished import open_model
from kdpipe.tasks import student

SHORT = {"data.image_size": 32, "data.augment": True, "distill.lr": 0.003}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return tmp_path_factory.mktemp("small")


@pytest.fixture(scope="module")
def small(hub):
    with small_session(hub) as session:
        yield session


def one_line(folder, **data):
    (folder / "spec.json").write_text(json.dumps({"data": {"path": "photos", **data}}))
    return folder / "spec.json"


def predictions(result):
    with result.report.with_name("predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_it_adapts_a_teacher_and_distils_a_student(small, hub, tmp_path):
    photos(tmp_path / "photos")
    result = small.run(
        one_line(tmp_path, val_fraction=0.1), overrides=SHORT | {"baseline": False, "export.int8": False}
    )
    assert {"teacher", "finetune", "targets", "distill", "report"} <= ran(result) and "folds" not in ran(result)
    assert TEACHER in result.recipe["teacher"] and STUDENT in result.recipe["student"]
    assert min(result.accuracy.values()) > 0.7
    low, high = result.details["interval"]
    assert 0.4 < low < result.accuracy["onnx"] <= high

    def unchanged(stage, model):
        published = load_file(weights_file(hub / "hub", model))
        now = load_file(built(tmp_path, result, stage) / "model.safetensors")
        return {name: np.array_equal(now[name], published[name]) for name in published}

    assert {name for name, same in unchanged("finetune", TEACHER).items() if not same} == {
        "head.fc.weight",
        "head.fc.bias",
    }
    trained = unchanged("distill", STUDENT)
    assert trained["conv_stem.weight"] and trained["bn1.running_mean"] and not trained["conv_head.weight"]
    first, *_, last = (epoch["losses"] for epoch in facts_of(tmp_path, result, "distill")["history"])
    assert last["features"] < first["features"] and last["soft targets"] < first["soft targets"] / 2
    assert kdpipe.predict(result.model, [save(picture("red", 900), tmp_path / "new.png")])[0].label == "red"
    assert len(list(built(tmp_path, result, "targets").glob("view-*.npy"))) == 1


def test_the_teacher_sees_each_image_once_and_an_edit_gives_what_an_empty_store_would(small, tmp_path):
    def seen():
        return sum(len(np.load(pack)) for pack in tmp_path.glob(".kdpipe/cache/*"))

    def targets(**options):
        result = small.run(one_line(tmp_path, val_fraction=0.2), overrides=SHORT, until="targets", **options)
        store = options.get("store", tmp_path / ".kdpipe")
        folder = store / "stages" / next(stage.id for stage in result.stages if stage.name == "targets")
        return result.images["train"] + result.images["val"], (folder / "view-0.npy").read_bytes()

    photos(tmp_path / "photos", 10, classes=CLASSES[:2])
    assert targets()[0] == seen()
    photos(tmp_path / "photos", 11)
    count, features = targets()
    assert count == seen() and (count, features) == targets(store=tmp_path / "empty")

    kdpipe.gc(tmp_path / ".kdpipe", delete=True)
    assert count == seen()
    for pack in tmp_path.glob(".kdpipe/cache/*"):
        pack.write_bytes(pack.read_bytes()[:-4] + bytes(4))
    assert targets(force=["finetune"]) == (count, features)
    small.run(one_line(tmp_path, val_fraction=0.2), overrides=SHORT | {"distill.method": "labels"}, until="distill")
    kdpipe.gc(tmp_path / ".kdpipe", delete=True, unfinished=True)
    assert not seen()


def test_few_images_all_teach_and_none_is_scored_by_a_model_that_knows_its_label(small, tmp_path):
    """The labels are arbitrary, so a model can only know those that it was told."""
    for seed in range(48):
        save(picture("red", seed), tmp_path / f"photos/{'ab'[seed % 2]}/{seed}.png")
    overrides = SHORT | {"data.augment": False, "distill.epochs": 20, "gates.min_accuracy": 0.8}
    result = small.run(one_line(tmp_path), overrides=overrides)
    assert result.status == "gate_missed" and result.images == {"train": 48, "val": 0, "test": 0}
    assert result.accuracy.keys() == {"teacher", "baseline", "student", "onnx"} and max(result.accuracy.values()) < 0.72
    assert result.details["interval"][0] < 0.5 < result.details["interval"][1]
    answers = kdpipe.predict(result.model, [tmp_path / "photos"])
    assert np.mean([each.label == each.path.parent.name for each in answers]) > 0.85

    rows = predictions(result)
    assert len({row["image"] for row in rows}) == 48 and all(row["image"][0] == row["true label"] for row in rows)
    assert np.mean([row["label"] == row["true label"] for row in rows]) == pytest.approx(result.accuracy["onnx"])
    assert result.details["cross_validation"] == {"folds": 3, "images": 48, "splits": ["val", "test"]}
    for text in (
        " ".join(result.notes),
        result.report.read_text(),
        result.model.with_name("MODEL_CARD.md").read_text(),
    ):
        assert "are cross-validated" in text
    assert "quantize" not in ran(result) and "too few" in result.details["why"]


def test_a_test_set_of_the_user_stays_apart_and_is_scored_by_the_delivered_file(small, tmp_path):
    photos(tmp_path / "photos", 8), photos(tmp_path / "field", 5, start=50)
    overrides = SHORT | {"distill.epochs": 2, "baseline": False, "export.int8": True, "export.max_int8_loss": 1}
    result = small.run(one_line(tmp_path, test="field"), overrides=overrides)
    assert "folds" in ran(result) and result.images == {"train": 24, "val": 0, "test": 15}
    said = {each.path.name: each.probability for each in kdpipe.predict(result.model, [tmp_path / "field"])}
    listed = {row["image"].rpartition("/")[2]: float(row["probability"]) for row in predictions(result)}
    assert listed == pytest.approx(said, abs=1e-3)


def test_cross_validation_resumes_in_the_middle_of_a_fold(small, tmp_path):
    photos(tmp_path / "photos", 8)
    (spec := tmp_path / "spec.json").write_text(
        json.dumps(
            {
                "data": {"path": "photos", "augment": True, "image_size": 16},
                "student": {"model": "lenet5_half"},
                "distill": {"epochs": 2},
            }
        )
    )
    whole = built(tmp_path, small.run(spec, until="distill"), "distill")
    first, labels = job_of(spec, "distill", tmp_path / "job"), []
    first.progress = lambda label, done, total: label.startswith("fold 2") and done == 3 and first.stopping.set()
    with pytest.raises(KeyboardInterrupt):
        student.train(first)
    second = job_of(spec, "distill", tmp_path / "job")
    second.progress = lambda label, done, total: labels.append((label[:6], done))
    student.train(second)
    assert labels[0] == ("fold 2", 4)
    assert np.allclose(np.load(second.out / "held-out.npy"), np.load(whole / "held-out.npy"), atol=1e-4)


def test_photos_get_a_second_teacher_and_a_larger_input_unless_the_spec_decides(small, tmp_path):
    photos(tmp_path / "photos", 6, side=72)
    spec, short = one_line(tmp_path, augment=True, val_fraction=0.2), {"distill.epochs": 1, "export.int8": False}
    result = small.run(spec, overrides=short | {"baseline": False})
    assert {"teacher_2", "targets_2"} <= ran(result) and SECOND_TEACHER in result.recipe["teacher_2"]
    assert "224 x 224 px" in result.recipe["student"] and open_model(result.model).width == 256
    assert SECOND_TEACHER in result.model.with_name("MODEL_CARD.md").read_text()
    for decided in ({"effort": "fast"}, {"distill.method": "kd"}, {"teacher.model": f"timm:{TEACHER}"}):
        assert "teacher_2" not in small.plan(spec, overrides=decided).recipe


def test_a_teacher_that_misses_a_rare_flaw_is_given_up_and_the_baseline_is_not_trained_twice(small, tmp_path):
    photos(tmp_path / "photos", 60, classes=CLASSES[:1]), photos(tmp_path / "more", 3, start=500)
    for seed in range(200, 212):
        image = picture(CLASSES[0], seed)
        image.putpixel((seed % 24, 7 * seed % 24), (90, 90, 150))
        save(image, tmp_path / f"photos/flawed/{seed}.png")
    spec, short = one_line(tmp_path, unlabeled="more", image_size=32, augment=False), {"distill.epochs": 1}
    result = small.run(spec, overrides=short, until="distill")
    given_up = facts_of(tmp_path, result, "distill")
    assert "labels alone" in given_up["notes"][0] and "history" not in given_up
    baseline = (built(tmp_path, result, "baseline") / "model.safetensors").read_bytes()
    alone = small.run(spec, overrides=short | {"baseline": False}, until="distill", force=["distill"])
    assert "history" in facts_of(tmp_path, alone, "distill")
    assert (built(tmp_path, alone, "distill") / "model.safetensors").read_bytes() == baseline


def test_only_scarce_flaws_are_drawn_in_full_and_blended_with_good_images(small, tmp_path):
    def recipe(flawed):
        for seed in range(60 + sum(flawed)):
            grade = np.searchsorted(np.cumsum([60, *flawed]), seed, side="right")
            save(picture("blue", seed), tmp_path / f"{len(flawed)}/{grade}/{seed}.png")
        return small.plan(one_line(tmp_path, path=str(len(flawed)), image_size=32, val_fraction=0.3)).recipe["augment"]

    scarce, common = recipe([12]), recipe([12, 40])
    assert "no crops" in scarce and "shows through" in scarce
    assert common.startswith("gentle crops") and "shows through" not in common


def test_only_the_last_stage_learns_from_photos_unless_the_spec_states_a_rate(small, hub, tmp_path):
    photos(tmp_path / "photos", 6, side=72)
    spec, published = one_line(tmp_path, augment=True, image_size=128), load_file(weights_file(hub / "hub", STUDENT))

    def changed(**distill):
        short = {"distill": {"method": "labels", "epochs": 1, **distill}}
        trained = load_file(
            built(tmp_path, small.run(spec, overrides=short, until="distill"), "distill") / "model.safetensors"
        )
        return {name for name in published if not np.array_equal(trained[name], published[name])}

    by_default, with_a_rate = changed(), changed(lr=0.001)
    assert "conv_head.weight" in by_default < with_a_rate
    assert not any("running" in name or name.startswith("blocks.2") for name in by_default)
    assert any("running" in name and name.startswith("blocks.2") for name in with_a_rate)


def test_few_images_get_float_unless_a_gate_needs_int8_and_are_not_ranked_against_a_split(small, tmp_path):
    photos(tmp_path / "photos", 8)
    short = SHORT | {"distill.epochs": 2, "baseline": False, "export.max_int8_loss": 1, "gates.max_size_mb": 50}
    folded = small.run(one_line(tmp_path), overrides=short | {"name": "folded"})
    assert folded.details["precision"] == "float" and "too few" in folded.details["why"]
    split = small.run(one_line(tmp_path), overrides=short | {"name": "split", "distill.method": "kd"})
    compared = kdpipe.compare([each.report.parent for each in (folded, split)], out=tmp_path / "compared")
    assert len(compared["groups"]) == 2 and not compared["recommended"]
