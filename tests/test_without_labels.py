"""Distilling from the classes' names, or from a teacher, with few labels or none."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import CLASSES, built, command, facts_of, photos, picture, ran, save, stage_folder
from hypothesis import given
from hypothesis import strategies as st
from pinned_runs import small_session

from kdpipe.data.coverage import most_telling
from kdpipe.data.images import Images
from kdpipe.finished import open_model
from kdpipe.specs.methods import METHODS
from kdpipe.training.self_training import fit_from_names

SHORT = {
    "student": {"model": "lenet5_half"},
    "distill": {"epochs": 12, "batch_size": 16, "features": 0},
    "export": {"int8": False},
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with small_session(tmp_path_factory.mktemp("small")) as session:
        yield session


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    heap(folder := tmp_path_factory.mktemp("taught"), (40, 40, 40))
    return folder


def heap(folder, counts=(50, 30, 15)):
    for label, count in zip(CLASSES, counts, strict=True):
        for seed in range(1000, 1000 + count):
            save(picture(label, seed), folder / "heap" / f"{label}{seed}.png")


def spec_of(folder, teacher=None, more=None, **data):
    spec = SHORT | {"data": {"unlabeled": "heap", **data}, "teacher": teacher or {"image_size": 32}} | (more or {})
    (folder / "spec.json").write_text(json.dumps(spec))
    return folder / "spec.json"


def true_accuracy(result):
    model = open_model(result.model)
    return np.mean([model.classify(picture(label, seed))[0] == label for label in CLASSES for seed in range(500, 520)])


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([list(rows[0]), *(row.values() for row in rows)])


def label_of(image):
    return next(name for name in CLASSES if name in image.rpartition("/")[2])


def test_names_alone_teach_and_no_accuracy_is_claimed(small, tmp_path):
    heap(tmp_path)
    result = small.run(spec_of(tmp_path, classes={"red": [], "green": "green leaves", "blue": None, "<b>": "zebra"}))
    assert result.status == "ok", result.error
    assert result.accuracy == {} and "interval" not in result.details and "baseline" not in ran(result)
    assert result.details["classes"] == ["red", "green", "blue", "<b>"] and true_accuracy(result) > 0.85
    assert result.images["train"] == 0 and sum(result.images.values()) == 95
    assert any("match nothing" in note and '"<b>".' in note for note in result.notes)
    page = result.report.read_text()
    assert "Doubtful images" in page and "<b>&lt;b&gt;</b> <small>matches no image" in page
    rows = rows_of(result.report.with_name("predictions.csv"))
    assert len(rows) == result.images["test"] and all(label_of(row["image"]) == row["teacher's label"] for row in rows)


def test_a_bundle_teaches_and_labelled_validation_images_give_an_accuracy(small, finished, tmp_path):
    heap(tmp_path, (30, 30, 30)), photos(tmp_path / "field", 10, start=700, classes=CLASSES[:2])
    shutil.copy(tmp_path / "field/blue/blue700.png", tmp_path / "heap/copy.png")
    result = small.run(spec_of(tmp_path, {"model": str(finished / "runs/spec")}, val="field"))
    assert result.status == "ok", result.error
    assert result.details["classes"] == list(CLASSES) and result.images["test"] == 20
    assert result.accuracy.keys() == {"teacher", "student", "onnx"} and result.accuracy["onnx"] > 0.8
    assert any("1 copies" in note for note in result.notes)


def test_weights_teach_without_labels_and_their_normalisation_is_found(small, finished, tmp_path):
    from safetensors.numpy import load_file, save_file

    heap(tmp_path, (40, 40, 40))
    save_file(load_file(stage_folder(finished, "teacher") / "model.safetensors"), tmp_path / "w.safetensors")
    teacher = {"model": "cifar_resnet8", "weights": "w.safetensors"}
    result = small.run(spec_of(tmp_path, teacher, classes=list(CLASSES)))
    assert true_accuracy(result) > 0.85 and any("taken to be blue, green, red" in note for note in result.notes)
    assert small.plan(spec_of(tmp_path, teacher)).status == "ok"
    assert json.loads((stage_folder(tmp_path, "data") / "facts.json").read_text())["classes"] == ["0", "1", "2"]


@pytest.mark.parametrize(
    "method", [name for name, entry in METHODS.items() if entry.needs in ("outputs", "live outputs")]
)
def test_every_method_that_reads_the_teachers_answers_learns_without_labels(small, finished, taught, method):
    teacher = {"model": "cifar_resnet8", "weights": str(stage_folder(finished, "teacher") / "model.safetensors")}
    distill = {"distill": {"method": method, "epochs": 12, "batch_size": 16}}
    result = small.run(spec_of(taught, teacher, distill), until="distill")
    assert "distill" in ran(result) and facts_of(taught, result, "distill")["val"]["top1"] > 0.7


def test_labels_correct_names_that_mislead_and_no_image_meets_the_teacher_twice(small, tmp_path):
    heap(tmp_path, (30, 30, 30))
    classes = {"red": "red", "green": "blue", "blue": "green"}
    small.run(spec_of(tmp_path, classes=classes), until="guesses")
    packs = sorted(tmp_path.glob(".kdpipe/cache/*"))
    write_rows(
        tmp_path / "few.csv",
        [{"image": f"heap/{c}{n}.png", "label": c} for c in CLASSES[:2] for n in range(1000, 1006)],
    )
    result = small.run(spec_of(tmp_path, classes=classes, path="few.csv"), until="guesses")
    assert result.images["train"] == 12 and sum(result.images.values()) == 90
    assert sorted(tmp_path.glob(".kdpipe/cache/*")) == packs
    data = built(tmp_path, result, "data")
    pixels = Images(data, "train", data).pixels()
    said = np.load(built(tmp_path, result, "guesses") / "train-logits.npy").argmax(1)
    assert np.mean(said == pixels.mean((1, 2)).argmax(1)) > 0.9


def test_names_beside_mostly_labelled_images_are_cross_validated(small, tmp_path):
    photos(tmp_path / "photos", 10), save(picture("red", 99), tmp_path / "photos/unsorted/one.png")
    spec = {"data": {"path": "photos", "classes": ["Red", "green", "blue"], "augment": True, "image_size": 32}}
    (tmp_path / "spec.json").write_text(json.dumps(spec | SHORT | {"distill": {"epochs": 1}}))
    result = small.run(tmp_path / "spec.json", until="evaluate")
    assert {"folds", "baseline"} <= ran(result) and "names and the labels" in result.recipe["finetune"]
    assert facts_of(tmp_path, result, "evaluate")["scores"]["teacher"]["top1"] > 0.9


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data.classes": ["red"]}, "at least two"),
        ({"data.classes": ["red", "green", " Red"]}, '"red" is given twice'),
        ({"data.classes": "red, green"}, "Give a list"),
        ({"data.classes": None}, "nothing says what the classes are"),
        ({"data.path": "typo.csv"}, 'none of the classes: gren. Did you mean "green"'),
        ({"gates.min_accuracy": 0.5}, "accuracy is unknown"),
        ({"distill.method": "attention"}, "there are too few"),
        ({"distill.method": "mutual"}, "there are too few"),
        ({"teacher": {"model": "cifar_resnet8", "epochs": 1}}, "too few labels to train a teacher"),
        ({"teacher.model": "timm:convnext_tiny.fb_in22k"}, "cannot read the classes' names"),
    ],
)
def test_what_cannot_work_is_refused_before_the_teacher_runs(small, tmp_path, changes, words):
    heap(tmp_path, (8, 8, 8))
    write_rows(tmp_path / "typo.csv", [{"image": "heap/green1000.png", "label": "gren"}])
    result = small.run(spec_of(tmp_path, classes=list(CLASSES)), overrides=changes)
    assert result.status == "invalid" and words in result.error
    assert not (tmp_path / ".kdpipe/cache").exists()


def test_unlabelled_images_of_a_held_out_group_do_not_teach(small, tmp_path):
    heap(tmp_path, (12, 12, 12))
    rows = [
        {"image": f"heap/{c}{n}.png", "label": "", "split": "", "patient": n}
        for c in CLASSES
        for n in range(1000, 1012)
    ]
    rows[0] |= {"label": "blue", "split": "test"}
    write_rows(tmp_path / "list.csv", rows)
    images = small.plan(spec_of(tmp_path, unlabeled=None, path="list.csv", classes=list(CLASSES))).images
    assert images["test"] == 1 and sum(images.values()) == 34


def test_a_heap_of_one_class_is_refused(small, tmp_path):
    heap(tmp_path, (40, 0, 0))
    assert 'takes every image for "blue"' in small.run(spec_of(tmp_path, classes=["blue", "zebra"])).error


def test_rounds_of_labelling_build_on_each_other_and_lose_nothing(small, tmp_path):
    heap(tmp_path)
    spec, listed = spec_of(tmp_path, classes=list(CLASSES)), tmp_path / "to-label.csv"
    assert small.label(spec, 6).status == "ok"
    first = rows_of(listed)
    assert len(first) == 6 and {row["guess"] for row in first} == set(CLASSES)
    assert all((tmp_path / row["image"]).is_file() and row["guess"] == label_of(row["image"]) for row in first)
    assert (
        small.label(spec, 6).status == "ok" and rows_of(listed) == first and not list(tmp_path.glob("to-label.*.csv"))
    )

    typed = [row | {"label": label_of(row["image"]), "remark": "sure"} for row in first[:4]]
    write_rows(listed, typed, delimiter=";")
    edited = listed.read_bytes()
    for path in (None, "to-label.csv"):
        assert small.label(spec_of(tmp_path, classes=list(CLASSES), path=path), 5).status == "ok"
        second = rows_of(listed)
        assert [(row["image"], row["label"]) for row in second[:4]] == [(row["image"], row["label"]) for row in typed]
        assert len({row["image"] for row in second}) == 9 and (tmp_path / "to-label.1.csv").read_bytes() == edited
    assert small.plan(spec).images["train"] == 4

    shutil.copy(listed, tmp_path / "labels.csv")
    printed = command("label", spec, "--count", 3, "--json", "--set", "data.path=labels.csv", cwd=tmp_path).stdout
    third = [row["image"] for row in rows_of(listed)]
    assert third == [pick["image"] for pick in json.loads(printed)["details"]["picks"]] and len(third) == 3
    assert all(row["image"] not in third and row["image"] in (tmp_path / "to-label.html").read_text() for row in typed)


def clip(path, pictures, hold=3):
    import av

    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=4, width=48, height=48, bit_rate=10**6)
        for image in pictures:
            for _ in range(hold):
                container.mux(stream.encode(av.VideoFrame.from_image(image.resize((48, 48)))))
        container.mux(stream.encode())


def test_clips_are_sampled_and_each_stays_in_one_split(small, tmp_path):
    for number in range(10):
        clip(tmp_path / f"heap/{number}.mp4", [picture(CLASSES[n % 3], 10 * number + n) for n in range(6)])
    spec = spec_of(tmp_path, classes=list(CLASSES))
    result = small.run(spec, overrides={"distill.epochs": 1})
    assert sum(result.images.values()) == 60 and all(count % 6 == 0 for count in result.images.values())
    names = [row["image"].partition(" at ")[0] for row in rows_of(result.report.with_name("predictions.csv"))]
    assert all(names.count(name) == 6 and name.endswith(".mp4") for name in names)

    small.label(spec, 3)
    write_rows(tmp_path / "labels.csv", [row | {"label": row["guess"]} for row in rows_of(tmp_path / "to-label.csv")])
    again = small.label(spec, 3).details["picks"]
    assert len({row["image"] for row in (*again, *rows_of(tmp_path / "labels.csv"))}) == 6
    images = small.plan(spec, overrides={"data.path": "labels.csv"}).images
    assert images["train"] == 3 and sum(images.values()) == 60

    (tmp_path / "heap/cut.mp4").write_bytes((tmp_path / "heap/0.mp4").read_bytes()[:900])
    assert "cut.mp4" in small.plan(spec).error
    assert sum(small.plan(spec, overrides={"data.skip_unreadable": True}).images.values()) == 60


def test_a_single_clip_is_split_into_stretches(small, tmp_path):
    clip(tmp_path / "one.mp4", [picture(CLASSES[n % 3], n) for n in range(30)], hold=1)
    planned = small.plan(spec_of(tmp_path, unlabeled="one.mp4", classes=list(CLASSES)))
    assert sum(planned.images.values()) == 30 and planned.images["test"] % 3 == 0 < planned.images["test"]


def clusters(sizes, seed, noise=0.03):
    random = np.random.default_rng(seed)
    labels, centres = np.repeat(np.arange(len(sizes)), sizes), np.eye(len(sizes), 32) / 4 + np.eye(1, 32, 31)
    features = (centres[labels] + noise * random.standard_normal((len(labels), 32))).astype(np.float32)
    return features / np.linalg.norm(features, axis=1, keepdims=True), labels


@pytest.mark.parametrize("seed", range(3))
def test_refining_beats_the_names_alone_and_leaves_unequal_classes_unequal(seed):
    features, labels = clusters([300, 60, 15], seed)
    names = (np.eye(3, 32) / 8 + 0.06 * np.random.default_rng(seed).standard_normal((3, 32))).astype(np.float32)
    names[:, 31] = 0
    said = fit_from_names(features, np.full(len(labels), -1), names).logits(features).argmax(1)
    assert np.mean(said == labels) > max(0.99, np.mean((features @ names.T).argmax(1) == labels))


def test_a_name_that_matches_nothing_takes_no_cluster_and_a_rare_class_keeps_its_own():
    features, labels = clusters([200, 200, 4, 30], 0, noise=0.01)
    names = np.eye(4, 32, dtype=np.float32) / 2
    names[1, 3], names[3, 3] = 0.2, 0.1  # the second name covers two clusters
    said = fit_from_names(features, np.full(len(labels), -1), names).logits(features).argmax(1)
    assert np.array_equal(said, np.where(labels == 3, 1, labels))


@given(st.integers(0, 99), st.integers(1, 70))
def test_picks_are_distinct_allowed_and_go_where_no_label_is(seed, count):
    features, labels = clusters([30, 20, 10], seed, noise=0.01)
    features -= features.mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    known = np.arange(60) < 3
    picks = most_telling(features, np.full((60, 3), 1 / 3), known, ~known, count)
    assert len(set(picks)) == len(picks) == min(count, 57) and not known[picks].any()
    assert count < 2 or {1, 2} <= set(labels[picks])
