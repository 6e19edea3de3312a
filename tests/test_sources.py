"""Each form of the same images must give the same data as clean class folders."""

import gzip
import io
import json
import shutil
import struct
import sys
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import CLASSES, facts, photos, picture, ran, save

from kdpipe import InputError
from kdpipe.data.decode import why_unreadable
from kdpipe.data.items import Item
from kdpipe.errors import KdpipeError

COUNT = 12
ROWS = [(f"{label}/{label}{seed}.png", label) for label in CLASSES for seed in range(COUNT)]


@pytest.fixture
def fingerprint(session, tmp_path):
    def _fingerprint(path, **settings):
        result = session.run({"data": {"path": path, **settings}}, store=tmp_path / ".kdpipe", until="data")
        assert result.status == "ok", result.error
        shown = facts(tmp_path, "data")
        shutil.rmtree(tmp_path / ".kdpipe")
        return shown["fingerprint"]

    return _fingerprint


@pytest.fixture
def clean(tmp_path):
    return photos(tmp_path / "clean", COUNT, side=32)


def arrays(seeds=range(COUNT)):
    images = [np.asarray(picture(label, seed, 32)) for label in CLASSES for seed in seeds]
    return np.stack(images), np.repeat(CLASSES, len(seeds))


def test_wrappers_nesting_litter_and_links_change_nothing(fingerprint, clean, tmp_path):
    root = tmp_path / "messy" / "archive (1)" / "données"
    shutil.copytree(clean / "red", root / "warm" / "very" / "red")
    shutil.copytree(clean / "green", root / "cool" / "green")
    (root / "cool" / "blue").symlink_to(clean / "blue")
    (root / "cool/green/green0.png").rename(root / "cool/green/写真 #1, 'ok'.PNG")
    (root / "cool/green/green1.png").rename(root / "cool/green/no extension")
    for litter in ("__MACOSX/red/._a.png", "cool/green/._b.png", "cool/green/Thumbs.db", ".DS_Store", "warm/notes.txt"):
        (root / litter).parent.mkdir(parents=True, exist_ok=True)
        (root / litter).write_bytes(b"\0\5\x16\7")
    save(picture("red", 99), root / "cool/green/.ipynb_checkpoints/a.png")
    assert fingerprint(tmp_path / "messy") == fingerprint(clean)


@pytest.mark.parametrize("names", [("Train", "VALID", "Testing"), ("training_set", "validation", "test-images")])
def test_split_folders_under_their_usual_names(session, tmp_path, names):
    for number, name in enumerate(names):
        photos(tmp_path / name, 6 - number, start=10 * number, classes=CLASSES[number == 1 :])
    (tmp_path / names[2] / "warm").mkdir()
    (tmp_path / names[2] / "red").rename(tmp_path / names[2] / "warm" / "red")
    found = session.inspect(tmp_path)
    assert found["counts"] == {"train": [6, 6, 6], "val": [0, 5, 5], "test": [4, 4, 4]}
    assert found["cut"] == []


def test_a_class_may_be_called_train_and_accents_have_one_spelling(session, clean):
    (clean / "red").rename(clean / "train")
    (clean / "blue").rename(clean / unicodedata.normalize("NFD", "vélo"))
    assert session.inspect(clean)["classes"] == ["green", "train", "vélo"]


def test_ambiguous_nesting_asks_for_the_setting(session, tmp_path):
    for label in CLASSES:
        for year in (2025, 2026):
            for seed in range(3):
                save(picture(label, year * 10 + seed), tmp_path / label / str(year) / f"{seed}.png")
    with pytest.raises(InputError, match=r"data\.class_folders"):
        session.inspect(tmp_path)
    assert session.inspect(tmp_path, {"data.class_folders": "top"})["classes"] == list(CLASSES)


def test_link_loops_are_refused(session, clean):
    (clean / "red" / "again").symlink_to(clean)
    with pytest.raises(InputError, match="loop"):
        session.inspect(clean)


def lines(form, header=""):
    return header + "".join(
        form.format(p=p, back=p.replace("/", "\\"), l=label, id=p.split("/")[1][:-4]) for p, label in ROWS
    )


LISTS = {
    "plain.csv": lines("{p},{l}\n", "path,label\n"),
    "bare.csv": lines("{p}, {l}\n"),
    "excel.csv": lines('"{back}";{l};;\r\n;;;\r\n', "\ufeffMy photos;;;\r\n\r\nDatei;Klasse;;\r\n"),
    "swapped.tsv": lines("{l}\t./{p}\tme\n", "Class\tFile name\tphotographer\n"),
    "spaces.txt": lines("{p} {l}\n"),
    "ids.csv": lines("{id},{l}\r", "id,label\r"),
    "elsewhere.csv": lines("C:\\Users\\me\\clean\\{back},{l}\n", "sep=,\nfile,label\n"),
}


@pytest.mark.parametrize("name", LISTS)
def test_label_lists(fingerprint, clean, name):
    expected = fingerprint(clean)
    (clean / name).write_bytes(LISTS[name].encode())
    assert fingerprint(clean / name) == expected


def test_ambiguous_columns_are_named_and_can_be_chosen(session, fingerprint, clean):
    (clean / "l.csv").write_text(lines("{p},{l},x\n", "file,fine,coarse\n"))
    with pytest.raises(InputError, match=r"(?s)data\.columns\.label.*2: fine.*3: coarse"):
        session.inspect(clean / "l.csv")
    assert fingerprint(clean / "l.csv", columns={"label": "fine"}) == fingerprint(clean)


def test_split_and_group_columns(session, clean):
    rows = [f"{p},{label},{'Test' if i % COUNT < 3 else 'train'},{i // 3}" for i, (p, label) in enumerate(ROWS)]
    (clean / "l.csv").write_text("\n".join(["file,label,split,group", *rows]))
    counts = session.inspect(clean / "l.csv")["counts"]
    assert counts["test"] == [3, 3, 3]
    assert all(count in (3, 6) for count in counts["val"])


@pytest.mark.parametrize("change", [lambda x: x, lambda x: x / 255, lambda x: x.transpose(0, 3, 1, 2).astype(int)])
def test_npz(fingerprint, clean, tmp_path, change):
    x, y = arrays()
    np.savez(tmp_path / "a.npz", x_train=change(x), y_train=y)
    assert fingerprint(tmp_path / "a.npz") == fingerprint(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": np.zeros((3, 8, 8))}, "needs both x_train"),
        ({"x_train": np.zeros((3, 8, 8)), "y_train": np.zeros(2)}, "3 images and 2 labels"),
        ({"x_train": -np.ones((3, 8, 8)), "y_train": np.zeros(3)}, "not normalised"),
        ({"x_train": np.array([{}]), "y_train": np.zeros(1)}, "Python objects"),
        ({"x_train": np.zeros((10_001, 8, 8), "u1"), "y_train": np.arange(10_001)}, "Too many classes"),
    ],
)
def test_bad_npz(session, tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(InputError, match=message):
        session.inspect(tmp_path / "a.npz")


def test_parquet(fingerprint, clean, tmp_path):
    table = pyarrow.table(
        {
            "image": [{"bytes": (clean / path).read_bytes(), "path": path} for path, _ in ROWS],
            "label": [CLASSES[::-1].index(label) for _, label in ROWS],
        },
        metadata={"huggingface": json.dumps({"info": {"features": {"label": {"names": CLASSES[::-1]}}}})},
    )
    (tmp_path / "set" / "data").mkdir(parents=True)
    for shard, part in enumerate((table[:20], table[20:])):
        pyarrow.parquet.write_table(part, tmp_path / f"set/data/train-0000{shard}-of-00002.parquet", row_group_size=7)
    assert fingerprint(tmp_path / "set") == fingerprint(clean)


def test_cifar_batches(fingerprint, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/batches.meta.txt").write_text("\n".join(CLASSES) + "\n\n")
    for name, split, seeds in (("data_batch_1", "train", range(COUNT)), ("test_batch", "test", range(50, 53))):
        records = (
            bytes([CLASSES.index(y)]) + x.transpose(2, 0, 1).tobytes() for x, y in zip(*arrays(seeds), strict=True)
        )
        (tmp_path / f"bin/{name}.bin").write_bytes(b"".join(records))
        photos(tmp_path / "folders" / split, len(seeds), 32, seeds[0])
    assert fingerprint(tmp_path / "bin") == fingerprint(tmp_path / "folders")


def test_idx_with_numbers_in_numeric_order(session, fingerprint, tmp_path):
    x, y = arrays()[0][..., 0], np.repeat([2, 10, 1], COUNT).astype("u1")
    (tmp_path / "idx").mkdir()
    for name, values in (("train-images-idx3-ubyte.gz", x), ("train-labels-idx1-ubyte.gz", y)):
        header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
        (tmp_path / "idx" / name).write_bytes(gzip.compress(header + values.tobytes()))
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y)
    assert fingerprint(tmp_path / "idx") == fingerprint(tmp_path / "a.npz")
    assert session.inspect(tmp_path / "idx")["classes"] == ["1", "2", "10"]


def test_unreadable_images_are_listed_together_or_skipped(session, fingerprint, clean, tmp_path):
    expected, whole = fingerprint(clean), io.BytesIO()
    picture("red", 77, 200).save(whole, "JPEG")
    for name, content in {"empty.png": b"", "text.jpg": b"<html>", "cut.jpg": whole.getvalue()[:2000]}.items():
        (clean / "red" / name).write_bytes(content)
    (clean / "red" / "gone.jpg").symlink_to("nowhere")
    result = session.run({"data": {"path": clean}}, store=tmp_path / "store")
    assert result.status == "invalid"
    assert all(word in result.error for word in ("empty.png", "text.jpg", "cut.jpg", "gone.jpg", "skip_unreadable"))
    assert fingerprint(clean, skip_unreadable=True) == expected


def test_skipped_images_are_tried_again_once_heic_can_be_read(session, clean, tmp_path, monkeypatch):
    def built():
        return ran(session.run({"data": {"path": clean, "skip_unreadable": True}}, store=tmp_path / "s", until="data"))

    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pillow_heif", None)
        assert "data" in built()
        assert "data" not in built()
    assert "data" in built()


def test_an_image_that_failed_only_once_is_not_taken_for_damaged(tmp_path):
    item = Item("a.png", "red", "", "", lambda: picture("red", 0))
    (decoded := tmp_path / "images.npy").touch()
    with pytest.raises(KdpipeError, match="could not be read a moment ago"):
        why_unreadable(item, decoded)
    assert not decoded.exists()


def test_a_class_without_training_images_is_refused(session, tmp_path):
    photos(tmp_path / "train", 5)
    photos(tmp_path / "test", 2, start=20)
    (tmp_path / "test/red").rename(tmp_path / "test/reds")
    with pytest.raises(InputError, match='no training images: reds. Did you mean "red"'):  # noqa: RUF043
        session.inspect(tmp_path)


def test_a_list_that_contradicts_the_folders_is_not_ignored(session, fingerprint, clean):
    expected = fingerprint(clean)
    (clean / "labels.csv").write_text(lines("{id},{l}\n", "id,label\n"))
    assert fingerprint(clean) == expected
    for number, (path, _) in enumerate(ROWS):
        (folder := clean / ("indoor", "outdoor")[number % 2]).mkdir(exist_ok=True)
        (clean / path).rename(folder / path.split("/")[1])
    with pytest.raises(InputError, match="groups the same images otherwise"):
        session.inspect(clean)
    assert fingerprint(clean / "labels.csv") == fingerprint(clean, labels_from="list") == expected
    assert session.inspect(clean, {"data.labels_from": "folders"})["classes"] == ["indoor", "outdoor"]


@pytest.mark.parametrize("column", ["group", "split"])
def test_a_list_beside_the_folders_keeps_its_groups_and_splits(fingerprint, clean, column):
    without = fingerprint(clean)
    values = {"group": list(range(4)), "split": ["train", "train", "val", "test"]}[column]
    rows = [f"{path},{label},{values[n % COUNT // 3]}\n" for n, (path, label) in enumerate(ROWS)]
    (clean / "labels.csv").write_text(f"path,label,{column}\n" + "".join(rows))
    assert fingerprint(clean) == fingerprint(clean / "labels.csv") != without
    assert fingerprint(clean, class_folders="leaf") == without


@pytest.mark.parametrize("form", ["folders", "npz"])
def test_of_a_source_with_several_splits_only_the_named_one_is_added(session, clean, tmp_path, form):
    other, seeds = tmp_path / "other", {"train": range(50, 55), "test": range(60, 62)}
    for split, own in seeds.items():
        photos(other / split, len(own), side=32, start=own[0])
    if form == "npz":
        packed = {f"{axis}_{s}": a for s, own in seeds.items() for axis, a in zip("xy", arrays(own), strict=True)}
        np.savez(other := tmp_path / "other.npz", **packed)
    assert session.inspect(clean, {"data.test": str(other)})["counts"]["test"] == [2, 2, 2]
    with pytest.raises(InputError, match="several splits, and none is val"):
        session.inspect(clean, {"data.val": str(other)})


def test_inspect_names_a_leak(session, tmp_path):
    photos(tmp_path / "train", COUNT)
    photos(tmp_path / "test", 2)
    assert any("Left out 6 copies" in problem for problem in session.inspect(tmp_path)["problems"])


def test_two_packed_sets_in_one_folder_are_not_merged(session, tmp_path):
    for name in ("digits", "letters"):
        (tmp_path / f"{name}-train-images-idx3-ubyte").touch()
    with pytest.raises(InputError, match="several data sets"):
        session.inspect(tmp_path)


def test_numbers_lose_only_a_spreadsheets_decimals(session, clean):
    numbers = {"red": "10", "green": '"10,000"', "blue": "3.0"}
    (clean / "l.csv").write_text("".join(f"{path},{numbers[label]}\n" for path, label in ROWS))
    assert session.inspect(clean / "l.csv")["classes"] == ["10", "10,000", "3"]


def test_lists_by_split_may_repeat_bare_names_and_leave_splits_blank(session, tmp_path):
    for split, start in (("train", 0), ("test", 50)):
        for number in range(18):
            save(picture(CLASSES[number % 3], start + number), tmp_path / split / f"{number}.png")
        rows = [f"{n}.png,{CLASSES[n % 3]},{'val' if n < 3 and split == 'train' else ''}\n" for n in range(18)]
        (tmp_path / f"{split}.csv").write_text("".join(rows))
    assert session.inspect(tmp_path)["images"] == {"train": 15, "val": 3, "test": 18}
