import shutil

import numpy as np
import pytest
from helpers import CLASSES, facts, photos, picture, save, stage_folder, write_spec
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from kdpipe.data import similar, split

SHARES = {split.VAL: 0.1, split.TEST: 0.1}
seeds = st.integers(0, 2**32)


def cut(hashes, labels, groups=None):
    thumbnails = np.stack([np.random.default_rng(h).integers(0, 256, similar.THUMBNAIL, np.uint8) for h in hashes])
    groups = np.full(len(hashes), -1) if groups is None else groups
    images = split.Catalogue(
        hashes, np.ones(len(hashes)), labels, groups, similar.find_links(hashes, thumbnails, similar.BURST)
    )
    return split.cut(images, split.tolerances(images, similar.BURST), np.zeros(len(hashes), int), SHARES)


def draw(seed, count, classes):
    random = np.random.default_rng(seed)
    return random.integers(0, 2**64, count, np.uint64), np.arange(count) % classes, random


@given(seeds, st.integers(1, 100))
def test_adding_images_moves_no_old_ones(seed, more):
    hashes, labels, _ = draw(seed, 400 + more, 2)
    assert (cut(hashes[:400], labels[:400]) == cut(hashes, labels)[:400]).all()


@given(seeds, st.integers(3, 9), st.integers(2, 6))
def test_small_classes_reach_every_split_in_any_order(seed, each, classes):
    hashes, labels, random = draw(seed, each * classes, classes)
    splits, order = cut(hashes, labels), random.permutation(len(hashes))
    assert all(set(splits[labels == label]) == {0, 1, 2} for label in range(classes))
    assert (cut(hashes[order], labels[order]) == splits[order]).all()


@pytest.mark.parametrize("size", [1, 3, 10])
def test_groups_of_any_size_are_cut_in_the_asked_shares(size):
    hashes, _, _ = draw(size, 600 * size, 1)
    groups = np.arange(len(hashes)) // size
    assert np.bincount(cut(hashes, groups % 2, groups)) / len(hashes) == pytest.approx([0.8, 0.1, 0.1], abs=0.04)


@given(seeds)
def test_identical_images_and_groups_never_straddle(seed):
    hashes, labels, random = draw(seed, 120, 3)
    hashes[:30], groups = random.choice(hashes, 30), random.integers(-60, 25, 120).clip(-1)
    splits = cut(hashes, labels, groups)
    assert all(len(set(splits[hashes == value])) == 1 for value in hashes)
    assert all(len(set(splits[groups == group])) <= 1 for group in range(25))


def test_copies_are_found_among_many_images():
    random = np.random.default_rng(0)
    originals = np.stack([np.asarray(picture("red", seed)) for seed in range(5000)])
    copies = (originals[:200] + random.integers(-2, 3, originals[:200].shape)).clip(0, 255).astype(np.uint8)
    links = similar.find_links(np.arange(5200), np.concatenate([originals, copies]), similar.COPY)
    assert set(zip(links.first.tolist(), links.second.tolist(), strict=True)) == {(i, 5000 + i) for i in range(200)}


def test_resized_copies_and_bursts_stay_together(session, tmp_path):
    for label in CLASSES:
        for seed in range(20):
            image, folder = picture(label, seed, 160), tmp_path / "photos" / label
            save(image, folder / f"{seed}.png")
            save(image.resize((100, 100)), folder / f"{seed}-small.jpg", quality=70)
            save(ImageEnhance.Brightness(image.crop((4, 2, 160, 158))).enhance(1.05), folder / f"{seed}-next.jpg")
    counts = session.inspect(tmp_path / "photos")["counts"]
    assert all(count and count % 3 == 0 for split_counts in counts.values() for count in split_counts)


def test_a_long_burst_stays_in_training(session, tmp_path):
    photos(tmp_path, 20, 96)
    for step in range(30):
        save(ImageEnhance.Brightness(picture("red", 99, 96)).enhance(0.9 + step / 150), tmp_path / f"red/b{step}.png")
    counts = session.inspect(tmp_path)["counts"]
    assert counts["train"][2] >= 40
    assert session.inspect(tmp_path)["problems"] == []


def test_a_fixed_camera_still_splits_and_drops_nothing(session, tmp_path):
    part, random = np.asarray(picture("red", 0, 96)), np.random.default_rng(0)
    for name, count in (("train", 30), ("test", 6)):
        for label in ("good", "flawed"):
            for number in range(count):
                pixels = (part + random.normal(0, 2, part.shape)).clip(0, 255).astype(np.uint8)
                pixels[40:43, 40:43] *= label == "good"
                save(Image.fromarray(pixels), tmp_path / name / label / f"{number}.png")
    found = session.inspect(tmp_path)
    assert sum(found["images"].values()) == 72
    assert min(found["counts"]["val"]) >= 1
    assert min(found["counts"]["train"]) >= 20


def test_copies_leave_training_look_alikes_stay_and_conflicts_are_reported(session, tmp_path):
    photos(tmp_path / "train", 10, 96)
    photos(tmp_path / "test", 4, 96, start=50)
    save(picture("red", 50, 96), tmp_path / "train/red/same.png")
    save(picture("red", 51, 96).resize((70, 70)), tmp_path / "train/red/smaller.jpg", quality=90)
    flawed = picture("red", 52, 96)
    flawed.putpixel((5, 5), (0, 0, 0))
    save(flawed, tmp_path / "train/blue/look-alike.png")
    save(picture("green", 1, 96), tmp_path / "train/blue/conflict.png")
    found = session.inspect(tmp_path)
    assert sorted(name.rpartition("/")[2] for name in found["leaks"]) == ["same.png", "smaller.jpg"]
    assert len(found["conflicts"]) == 1
    assert "train/blue/conflict.png (blue)" in " ".join(found["conflicts"][0])


@pytest.mark.parametrize("stage", ["unlabeled", "teacher_data"])
def test_held_out_images_are_kept_out_of_other_sources(session, project, stage):
    shutil.copytree(project / "photos", project / "more")
    spec = write_spec(project, data={"unlabeled": "more"}, teacher={"model": "lenet5", "data": "more"})
    result = session.run(spec, until=stage)

    def hashes(name, splits):
        index, records = (np.load(stage_folder(project, name) / file) for file in ("index.npy", "images.npy"))
        return set(records["hash"][index["position"][np.isin(index["split"], splits)]])

    assert hashes(stage, [0, 1, 2]) == hashes("data", [0])
    assert len(facts(project, stage)["leaks"]) == result.images["val"] + result.images["test"]


TURNS = [lambda image, way=way: image.transpose(way) for way in Image.Transpose]


@pytest.mark.parametrize("side", [32, 96])
def test_mirrored_and_turned_copies_never_cross_splits(session, tmp_path, side):
    for label in CLASSES:
        for seed in range(14):
            image = picture(label, seed, side)
            for number, variant in enumerate([image, TURNS[seed % 7](image), TURNS[(seed + 3) % 7](image)]):
                save(variant, tmp_path / "cut" / label / f"{seed}-{number}.jpg", quality=90)
                is_tested = seed < 4 and not number
                save(variant, tmp_path / "given" / ("test" if is_tested else "train") / label / f"{seed}-{number}.png")
    found = session.inspect(tmp_path / "cut")
    assert all(count and count % 3 == 0 for counts in found["counts"].values() for count in counts)
    assert any("126 images are mirrored or turned" in problem for problem in found["problems"])
    leaks = {name.rpartition("/")[2] for name in session.inspect(tmp_path / "given")["leaks"]}
    assert leaks == {f"{seed}-{number}.png" for seed in range(4) for number in (1, 2)}


def test_only_real_copies_are_taken_for_turned_ones():
    originals = [picture("red", seed, 96) for seed in range(3000)]
    slanted = [image.rotate(12, Image.BILINEAR) for image in originals[:50]]
    thumbnails = np.stack([similar.thumbnail(np.asarray(image)) for image in originals + slanted])
    links = similar.find_links(np.arange(3050), thumbnails, similar.BURST)
    assert set((links.second - links.first)[links.turned]) == {3000}
    assert links.turned.sum() >= 25


@pytest.mark.parametrize("cameras", [3, 12])
def test_several_fixed_cameras_lose_no_frames(session, tmp_path, cameras):
    random = np.random.default_rng(0)
    for camera in range(cameras):
        for label in ("good", "flawed"):
            for number in range(5):
                pixels = (picture("red", camera, 96) + random.normal(0, 2, (96, 96, 3))).clip(0, 255).astype(np.uint8)
                pixels[10 * number : 10 * number + 6, 40:46] *= label == "good"
                save(
                    Image.fromarray(pixels),
                    tmp_path / ("train" if number else "test") / label / f"{camera}-{number}.png",
                )
    found = session.inspect(tmp_path)
    assert (found["leaks"], sum(found["images"].values())) == ([], 10 * cameras)
    assert min(found["counts"]["train"]) >= 2 * cameras


def test_a_picture_that_was_turned_inside_its_wide_frame_is_found():
    originals = [picture("red", seed, 160).crop((0, 0, 160, 120)) for seed in range(100)]
    images = originals + [image.rotate(90) for image in originals]
    thumbnails = np.stack([similar.thumbnail(np.asarray(image)) for image in images])
    links = similar.find_links(np.arange(200), thumbnails, similar.BURST, 4 / 3)
    assert set((links.second - links.first)[links.turned]) == {100}
    assert len(set(links.first[links.turned])) >= 95
