"""Data sets as they are published and saved: each image gets the label, split and group that its owner meant."""

import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from helpers import CLASSES, built, photos, picture, save, write_spec
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kdpipe import InputError
from kdpipe.data import labels
from kdpipe.data.sources import list_source
from kdpipe.data.split import group_numbers
from kdpipe.specs.data import Data

PETS = {f"{kind[0]}{number}": kind for kind in ("cat", "dog") for number in range(6)}
BATCHES = [f"batch{number % 2}/{name}.jpg" for number, name in enumerate(PETS)]
FLAT = [f"{name}.jpg" for name in PETS]
SORTED = [f"{label}/{name}.jpg" for name, label in PETS.items()]


def lay(root, images, files=None):
    for number, name in enumerate(images):
        save(picture("red", number, 48), root / name)
    for name, content in (files or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def listed(root, **settings):
    return list_source(root, Data(**settings))


def read(root, field="label", **settings):
    return {Path(entry.path).stem: getattr(entry, field) for entry in listed(root, **settings).entries}


def table(form, header=""):
    cells = [{"n": n, "l": label, "cat": int(label == "cat"), "dog": int(label == "dog")} for n, label in PETS.items()]
    return header + "".join(form.format(i=i, odd=i % 2, **each) for i, each in enumerate(cells))


def workbook():
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Labelled in May"])
    sheet = book.create_sheet("Photos")
    for row in [("Pets",), (), ("File", "Label"), *((f"{name}.jpg", label) for name, label in PETS.items())]:
        sheet.append(row)
    sheet.merge_cells("B4:B9")
    book.save(content)
    return content.getvalue()


PLAIN = table("{n}.jpg,{l}\r\n", "image,label\r\n")
LISTS = {
    "workbook": {"labels.xlsx": workbook()},
    "utf-16": {"labels.txt": PLAIN.replace(",", "\t").encode("utf-16")},
    "in a subfolder": {"annotations/all.csv": PLAIN},
    "beside other text": {"labels.csv": PLAIN, "notes.txt": "Taken in May, see c0.\n", "log.csv": "epoch,loss\n1,2\n"},
    "json lines": {"metadata.jsonl": table('{{"file_name": "batch{odd}/{n}.jpg", "label": "{l}"}}\n')},
    "json mapping": {"labels.json": json.dumps({f"{name}.jpg": label for name, label in PETS.items()})},
    "one-hot": {"_classes.csv": table("{n}.jpg, {cat}, {dog}\n", "filename, cat, dog\n")},
    "one-hot decimals": {"truth.csv": table("{n},{cat}.0,{dog}.0,0.0\n", "image,cat,dog,UNK\n")},
    "number and name": {"labels.csv": table("{i},{n}.jpg,{dog},{l}\n", ",image,label,class_name\n")},
    "label first": {"labels.txt": table("{l} {n}.jpg\n")},
    "lined up": {"labels.txt": table("{n}.jpg   {l}    lab{odd}\n", "image    label  site\n")},
    "json by class": {
        "sorted.json": json.dumps({kind: [f for f in FLAT if f[0] == kind[0]] for kind in ("cat", "dog")})
    },
    "json by name": {"info.json": json.dumps({f"{name}.jpg": {"species": label} for name, label in PETS.items()})},
    "json lines called json": {"all.json": table('{{"image": "{n}.jpg", "label": "{l}"}}\n')},
    "label studio": {
        "project.json": json.dumps(
            [
                {"annotations": [{"result": [{"value": {"choices": [label]}}]}], "data": {"image": path}}
                for name, label in PETS.items()
                for path in [f"/data/upload/1/0a1b2c3d-{name}.jpg"]
            ]
        )
    },
    "one list a class": {"cat.txt": "\n".join(FLAT[:6]), "dog.txt": "\n".join(FLAT[6:])},
    "addresses": {"labels.csv": table("https://example.org/pets/{n}.jpg,{l}\n")},
    "an old extension": {"labels.csv": PLAIN.replace(".jpg", ".png")},
    "beside a list of other facts": {"a.csv": table("{n}.jpg,{odd},7\n", "image,sex,age\n"), "b.csv": PLAIN},
    "a label called lesion": {"labels.csv": PLAIN.replace("label", "lesion")},
    "named like a licence": {"license_plates.csv": PLAIN},
    "a total below": {"labels.csv": PLAIN + "Total,12\n"},
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_outweighs_folders_that_are_batches(tmp_path, name):
    assert read(lay(tmp_path, BATCHES, LISTS[name])) == PETS


def test_windows_1252_keeps_its_accents(tmp_path):
    lay(tmp_path, FLAT, {"labels.csv": PLAIN.replace("cat", "crème").replace("dog", "œuf").encode("cp1252")})
    assert set(read(tmp_path).values()) == {"crème", "œuf"}


def test_lined_up_columns_without_names_must_be_chosen(tmp_path):
    lay(tmp_path, FLAT, {"labels.csv": table("{n}.jpg  {dog}.0     kind{odd}\n")})
    with pytest.raises(InputError, match=r"(?s)data\.columns\.label.*'0\.0'.*'kind0'"):
        listed(tmp_path)
    assert read(tmp_path, columns={"label": 2}) == {name: str(int(label == "dog")) for name, label in PETS.items()}


@pytest.mark.parametrize(
    "form",
    ["train/{l}.{i}.jpg", "images/{l}_1{i}.jpg", "{l} ({i}).jpg", "day{odd}/00{i}_{l}.jpg", "10{odd}APPLE/{l}{i}.jpg"],
)
def test_labels_in_file_names(tmp_path, form):
    names = table(form + "\n").splitlines()
    assert read(lay(tmp_path, names)) == {Path(n).stem: label for n, label in zip(names, PETS.values(), strict=True)}


def test_a_cameras_names_are_no_labels(session, tmp_path):
    lay(tmp_path, [f"{prefix}_{number}.jpg" for prefix in ("IMG", "DSC") for number in range(6)])
    with pytest.raises(InputError, match="images, but no labels"):
        session.inspect(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"labels.xlsx": b"PK damaged"},
        {"labels.mat": b"MATLAB"},
        {"all.csv": PLAIN.encode("utf-16-le")},
        {"all.csv": PLAIN.replace(".jpg", "-old.jpg")},
        {"coco.json": json.dumps({"images": [{"file_name": name} for name in BATCHES], "categories": ["cat"]})},
        {name.replace(".jpg", ".txt"): "cat" for name in BATCHES},
    ],
)
def test_labels_that_cannot_be_read_are_not_outvoted(tmp_path, files):
    lay(tmp_path, BATCHES, files)
    with pytest.raises(InputError, match=r"labels\.xlsx cannot be read|seems to hold labels"):
        listed(tmp_path)
    assert set(read(tmp_path, labels_from="folders").values()) == {"batch0", "batch1"}


def test_a_list_that_corrects_a_class_folder_is_ambiguous(tmp_path):
    lay(tmp_path, SORTED, {"labels.csv": PLAIN.replace("c0.jpg,cat", "c0.jpg,dog")})
    with pytest.raises(InputError, match='in "cat" is "dog" there'):
        listed(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("c0.jpg,cat", 'c0.jpg,"cat, dog"'),
        PLAIN.replace("c0.jpg,cat", "c0.jpg,cat|bird"),
        PLAIN.replace("c0.jpg,cat", "c0.jpg,cat dog"),
        PLAIN.replace("c0.jpg,cat", "c0.jpg,cat,dog"),
        PLAIN.replace("cat", '"cat,pet"').replace("dog", '"dog,wild"'),
        PLAIN.replace("label", "label,label2").replace("c0.jpg,cat", "c0.jpg,cat,dog"),
        PLAIN + "c0.jpg,dog\nc1.jpg,dog\n",
        table("{n}.jpg,{cat},{odd}\n", "image,cat,dog\n"),
    ],
)
def test_several_labels_an_image_are_refused_by_name(tmp_path, content):
    with pytest.raises(InputError, match="several labels"):
        listed(lay(tmp_path, FLAT, {"labels.csv": content}))


@pytest.mark.parametrize("names", [{"dog", "hot dog"}, {"tench, Tinca tinca", "goldfish, Carassius"}, {"10", "10,000"}])
def test_a_separator_alone_is_no_second_label(names):
    assert labels.refuse_several(names, "") is None


@given(st.lists(st.sampled_from(["Big Cat", "big cat", "big\xa0cat", "\u200bbig  cat", "BIG CAT\ufeff"]), min_size=1))
def test_spellings_make_one_class(cells):
    (name,) = set(labels.spellings(cells).values())
    assert name.lower() == "big cat"


def test_an_alphabet_keeps_its_capitals():
    assert len(set(labels.spellings("abcdefABCDEF").values())) == 12


@pytest.mark.parametrize(
    ("cell", "others", "missing"),
    [
        ("#N/A", "ab", True),
        ("#WERT!", "ab", True),
        ("#1", "ab", False),
        ("NA", ["cat"], True),
        ("NA", ["EU", "AS"], False),
        ("none", ["dent"], False),
        ("-1", "012", True),
        ("-1", "1", False),
    ],
)
def test_what_means_no_label(cell, others, missing):
    assert (cell in labels.non_labels({cell, *others})) == missing


def test_split_flags_and_several_group_columns(tmp_path):
    header = "image,patient_id,lesion_id,is_valid,age,dx\n"
    lay(
        tmp_path,
        FLAT,
        {"labels.csv": table("{n}.jpg,p{odd}{dog},{l}{i},{odd},7,{l}\n", header).replace("cat1,", "cat0,")},
    )
    assert list(read(tmp_path, "split").values()).count("val") == 6
    numbers = dict(zip(read(tmp_path), group_numbers(list(read(tmp_path, "group").values())), strict=True))
    assert len({numbers[f"c{i}"] for i in range(6)}) == 1  # two patients, joined by one lesion
    assert len({numbers[f"d{i}"] for i in range(6)}) == 2
    assert "ignored: age." in " ".join(listed(tmp_path).notes)


def test_lists_of_names_split_class_folders(tmp_path):
    lay(tmp_path, SORTED, {"meta/test.txt": "cat/c0\ndog/d0\n"})
    assert {name for name, split in read(tmp_path, "split").items() if split == "test"} == {"c0", "d0"}
    assert read(tmp_path) == PETS


def test_class_folders_with_a_list_for_validation(tmp_path):
    images = [f"train/{label}/images/{name}.jpg" for name, label in PETS.items()] + [
        "val/images/v.jpg",
        "val/images/w.jpg",
    ]
    lay(tmp_path, images, {"val/val_annotations.txt": "v.jpg\tdog\t0\t5\nw.jpg\tcat\t3\t9\n"})
    assert read(tmp_path) == PETS | {"v": "dog", "w": "cat"}


@pytest.mark.parametrize(
    "place", ["test", "test1", "test_stg1", "test/unknown", "test/batch1", "test/test", "Unlabelled", "train/unlabeled"]
)
def test_unlabelled_folders(tmp_path, place):
    lay(tmp_path, [f"train/{name}" for name in SORTED] + [f"{place}/x.jpg"])
    assert read(tmp_path) == PETS | {"x": ""}


@pytest.mark.parametrize(("image", "label"), [("test/x.jpg", ""), ("test/cat/x.jpg", "cat")])
def test_a_test_folder_beside_the_classes(tmp_path, image, label):
    assert read(lay(tmp_path, [*SORTED, image])) == PETS | {"x": label}
    assert read(tmp_path, "split")["x"] == "test"


def test_a_class_may_have_a_splits_name(tmp_path):
    lay(tmp_path, [*SORTED, "unsorted/x.jpg"])
    assert read(tmp_path, splits={"unsorted": "train"}) == PETS | {"x": "unsorted"}


@pytest.mark.parametrize(
    "files",
    [
        {"train_config.json": "{ // no JSON"},
        {"meta/files.csv": PLAIN + "gone.jpg,cat\n"},
        {"train.txt": "\n".join(SORTED[:3]), "sizes.json": json.dumps({name: [48, 48] for name in SORTED})},
        {"val_errors.txt": "cat/c0.jpg\n"},
        {"attributes.txt": table("{l}/{n}.jpg {l} spotted{odd}\n")},
    ],
)
def test_other_files_leave_class_folders_as_they_are(tmp_path, files):
    assert read(lay(tmp_path, SORTED, files)) == PETS
    assert set(read(tmp_path, "split").values()) <= {"", "train"}


@pytest.mark.parametrize(
    ("name", "split"), [("blood_test.csv", ""), ("train_test.csv", ""), ("train_val.csv", "train")]
)
def test_a_word_in_a_lists_name_does_not_hold_every_image_out(tmp_path, name, split):
    lay(tmp_path, [*FLAT, "x.jpg"], {name: PLAIN} | ({"test.csv": "image,label\nx.jpg,cat"} if split else {}))
    assert read(tmp_path, "split")["c0"] == split


def test_a_training_list_is_not_filled_up_from_the_folders(tmp_path):
    lay(tmp_path, SORTED, {"train.txt": "\n".join(SORTED[2:]), "test.txt": SORTED[1]})
    assert listed(tmp_path).left_out == {"images that the lists put in no split": [str(tmp_path / SORTED[0])]}


def test_bare_lists_that_overlap_are_no_classes(tmp_path):
    lay(tmp_path, BATCHES, {"files.txt": "\n".join(FLAT), "blurry.txt": FLAT[0]})
    assert set(read(tmp_path).values()) == {"batch0", "batch1"}


def test_a_list_of_right_paths_needs_no_search_of_its_folder(tmp_path):
    lay(tmp_path, FLAT, {"labels.csv": PLAIN})
    (tmp_path / "unrelated").symlink_to(tmp_path)  # a search would refuse the loop
    assert read(tmp_path / "labels.csv") == PETS


def test_a_lone_folder_is_no_class(tmp_path):
    lay(tmp_path, [f"Fotos/{name}" for name in FLAT], {"liste.csv": PLAIN.replace("image,label", "Bild,Befund")})
    assert read(tmp_path) == PETS


def test_names_that_training_and_test_folders_share(tmp_path):
    lay(tmp_path, [f"{folder}/{name}" for folder in ("train", "test") for name in FLAT], {"labels.csv": PLAIN})
    assert {(e.split, e.label) for e in listed(tmp_path).entries} == {("train", "cat"), ("train", "dog"), ("test", "")}


@pytest.mark.parametrize("separator", ", ")
def test_most_rows_may_be_bare_names(tmp_path, separator):
    bare = [f"{number}.jpg" for number in range(60)]
    lay(
        tmp_path,
        FLAT,
        dict.fromkeys(bare, "") | {"l.txt": table(f"{{n}}.jpg{separator}{{l}}\n", "\n".join(bare) + "\n")},
    )
    assert read(tmp_path) == PETS | dict.fromkeys(map(str, range(60)), "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table("{n}.jpg,{cat},0\n", "image,crack,dent\n"), "6 rows are marked in none of crack, dent"),
        (table("{n}.jpg,{l},1\n", "image,label,valid\n"), r"valid marks most.*columns\.split"),
        (table("{n}.jpg,{{box: {odd}}}\n", "image,objects\n"), "nested records"),
    ],
)
def test_columns_that_may_mean_something_else_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        listed(lay(tmp_path, FLAT, {"labels.csv": content}))


def test_labels_of_several_words_in_file_names(tmp_path):
    names = {f"{label}_{number}f3a": label for label in ("red_fox", "red_deer", "wolf") for number in range(3)}
    assert read(lay(tmp_path, [f"{name}.jpg" for name in names])) == names


def test_class_numbers_do_not_replace_the_names_of_files(tmp_path):
    names = table("{l}_{i}.jpg\n").splitlines()
    lay(tmp_path, names, {"list.csv": table("{l}_{i},{dog}\n", "image,class_id\n")})
    assert set(read(tmp_path).values()) == {"cat", "dog"}


def test_a_test_list_without_labels_lends_no_other_column(tmp_path):
    files = {"train.csv": table("{n}.jpg,{l},f\n", "id,target,sex\n"), "test.csv": "id,sex\nx.jpg,f\ny.jpg,f\n"}
    lay(tmp_path, [*FLAT, "x.jpg", "y.jpg"], files | {"sample_submission.csv": "id,target\nx.jpg,cat\ny.jpg,cat\n"})
    assert read(tmp_path) == PETS | {"x": "", "y": ""}


@pytest.mark.parametrize(
    "form", ["{l}/Imgs/{n}.png", "{l}/Imgs/{n}_mask.png", "{l}/Imgs/{n}_lesion.png", "{l}/masks/{n}.png"]
)
def test_masks_and_wrappers_are_neither_samples_nor_classes(tmp_path, form):
    lay(tmp_path, [f"{label}/Imgs/{name}.jpg" for name, label in PETS.items()])
    for name, label in PETS.items():
        mask = Image.new("L", (48, 48))
        mask.paste(255 * (label == "cat"), (9, 9, 30, 20))
        save(mask, tmp_path / form.format(n=name, l=label))
    listing = listed(tmp_path)
    assert (read(tmp_path), len(listing.entries), len(listing.left_out["masks"])) == (PETS, 12, 12)


def test_photos_that_are_named_like_masks_stay(tmp_path):
    lay(tmp_path, [f"{folder}/{n}.{kind}" for folder in ("mask", "bare") for n in range(3) for kind in ("jpg", "png")])
    assert len(listed(tmp_path).entries) == 12


def test_an_unknown_split_must_be_named(tmp_path):
    lay(tmp_path, [f"{split}/{name}" for split in ("train", "holdout") for name in SORTED])
    with pytest.raises(InputError, match=r'"holdout".*data\.splits'):
        listed(tmp_path)
    assert {entry.split for entry in listed(tmp_path, splits={"holdout": "test"}).entries} == {"train", "test"}


def test_every_file_is_used_or_named(session, tmp_path):
    content = PLAIN.replace("c0.jpg,cat", "c0.jpg,#N/A").replace("d0.jpg,dog", "d0.jpg,Dog") + "d1.jpg,dog\n"
    found = session.inspect(lay(tmp_path, [*FLAT, "extra.jpg"], {"labels.csv": content, "notes.doc": "?"}))
    assert (found["classes"], sum(found["images"].values()), found["unlabeled"]) == (["cat", "dog"], 11, ["c0.jpg"])
    assert found["left_out"] == {
        "rows that repeat another": ["labels.csv, line 14"],
        "images that no list names": ["extra.jpg"],
        "files that are not images": ["notes.doc"],
    }
    assert any('"Dog" as "dog"' in problem for problem in found["problems"])


def test_unlabelled_images_teach_unless_their_group_is_held_out(session, tmp_path):
    photos(tmp_path / "photos", 12)
    splits = {0: "test", 1: "val"}
    rows = [f"{c}/{c}{n}.png,{c * (n < 9)},{n % 9},{splits.get(n, '')}" for c in CLASSES for n in range(12)]
    (tmp_path / "photos/l.csv").write_text("\n".join(["image,label,patient,split", *rows]))
    result = session.run(write_spec(tmp_path, data={"path": "photos/l.csv"}), until="targets")
    assert result.images == {"train": 21, "val": 3, "test": 3, "unlabeled": 3}
    assert len(np.load(built(tmp_path, result, "targets") / "view-0.npy")) == 24


def shard(path, numbers, start=0, **columns):
    def content(seed):
        picture("red", seed).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue()}

    images = [content(seed) for seed in range(start, start + len(numbers))]
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": numbers, **columns}), path)
    return path


@pytest.mark.parametrize("hidden", [-1, None, float("nan")])
def test_parquet_rows_without_labels(session, tmp_path, hidden):
    shard(tmp_path / "train.parquet", [0, 1] * 6 + [hidden])
    shard(tmp_path / "test.parquet", [hidden] * 2, start=50, source=["a", "a"])
    found = session.inspect(tmp_path)
    assert (found["classes"], len(found["unlabeled"]), found["cut"]) == (["0", "1"], 3, ["val", "test"])


def test_parquet_classes_may_be_minus_one_and_one(session, tmp_path):
    assert session.inspect(shard(tmp_path / "all.parquet", [-1, 1] * 6))["classes"] == ["-1", "1"]


def test_two_sets_of_shards_are_not_pooled(tmp_path):
    for name in ("train", "test", "test_hard"):
        (tmp_path / f"{name}-00000-of-00001.parquet").touch()
    with pytest.raises(InputError, match=r'"test_hard".*data\.splits'):
        listed(tmp_path)
    assert len(listed(tmp_path, splits={"test_hard": "ignore"}).entries) == 2


def test_parquet_splits_and_shards_must_be_known(session, tmp_path):
    shard(tmp_path / "train-00000-of-00002.parquet", [0, 1] * 3)
    shard(tmp_path / "holdout-00000-of-00001.parquet", [0, 1], start=50)
    with pytest.raises(InputError, match=r'1 of the 2 shards of "train": 00001'):
        session.inspect(tmp_path)
    shard(tmp_path / "train-00001-of-00002.parquet", [0, 1] * 3, start=20)
    with pytest.raises(InputError, match=r'"holdout".*data\.splits'):
        session.inspect(tmp_path)
    assert session.inspect(tmp_path, {"data.splits.holdout": "test"})["counts"]["test"] == [1, 1]


@pytest.mark.parametrize(("column", "tested"), [(["train"] * 4, [2, 2]), (["train", "train", "test", "test"], [1, 1])])
def test_a_split_column_never_sends_data_test_to_training(session, tmp_path, column, tested):
    main = shard(tmp_path / "a/all.parquet", [0, 1] * 6)
    other = shard(tmp_path / "b/more.parquet", [0, 1] * 2, start=50, split=column)
    found = session.inspect(main, {"data.test": str(other)})
    assert (found["counts"]["test"], found["images"]["train"] + found["images"]["val"]) == (tested, 12)


def test_names_that_cut_across_class_folders_are_not_outvoted(tmp_path):
    names = table("{odd}/{l}.{i}.jpg\n").replace("0/", "anna/").replace("1/", "ben/").splitlines()
    with pytest.raises(InputError, match=r"names group them otherwise \(cat, dog\)"):
        listed(lay(tmp_path / "pets", names))
    assert set(read(tmp_path / "pets", labels_from="file_names").values()) == {"cat", "dog"}
    views = [name.replace("cat", "left").replace("dog", "right") for name in names]
    assert set(read(lay(tmp_path / "views", views)).values()) == {"anna", "ben"}
