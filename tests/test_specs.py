import json

import pytest
from helpers import photos

from kdpipe import InputError
from kdpipe.specs.load import load, parse_override
from kdpipe.specs.model import Spec


@pytest.fixture
def read(tmp_path):
    photos(tmp_path / "my" / "photos", count=1)

    def _read(content, **overrides):
        if isinstance(content, dict):
            content = json.dumps({"data": {"path": "my/photos"}} | content)
        (tmp_path / "job.json").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(tmp_path / "job.json", overrides)

    return _read


@pytest.mark.parametrize("path", ["my/photos", "my\\photos", ".\\my\\photos\\", "~/my/photos"])
def test_paths_as_people_type_them(read, tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    project = read("\ufeff" + json.dumps({"data": {"path": path}}, indent=1).replace("\n", "\r\n"))
    assert project.cells[""].data.path == str(tmp_path / "my" / "photos")
    assert project.name == "job"


def test_a_utf_16_spec_is_read(read):
    content = json.dumps({"name": "é", "data": {"path": "my/photos"}}, ensure_ascii=False)
    assert read(content.encode("utf-16")).name == "é"


def test_every_error_comes_at_once_with_its_path(read):
    with pytest.raises(InputError) as caught:
        read(
            {
                "distil": {},
                "distill": {"temprature": 2, "epochs": -1, "method": "kdd"},
                "finetune": {"layer": "head"},
                "student": {"model": "lenet"},
                "data": {"path": "my/fotos", "fit": "strech"},
            }
        )
    for expected in (
        'distil: Unknown key. Did you mean "distill"?',
        'distill.temprature: Unknown key. Did you mean "temperature"?',
        'finetune.layer: Unknown key. Did you mean "layers"?',
        "distill.epochs: Input should be greater than or equal to 1",
        'Did you mean "kd"?',
        'Did you mean "lenet5"?',
        'Did you mean "photos"?',
        'Did you mean "stretch"?',
    ):
        assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n "data": {"path": "a"}\n "seed": 1}', "line 3, column 2"),
        ('{"data": {"path": "C:\\Users"}}', "backslash"),
        ('{"data": {"path": "my\\train"}}', "backslash"),
        ('{"seed": 1, "seed": 2}', '"seed" is given twice'),
        ('{"data": {"path": "my"}, "distill": {"temperature": NaN}}', "distill.temperature: Input should be a finite"),
        ('{"data": {"path": "my"}, "distill": {"lr": 1e999}}', "distill.lr"),
        ('{"seed": ' + "9" * 5000 + "}", "too many digits"),
        ("[]", "one JSON object"),
        ("", "line 1, column 1"),
        ("[" * 100_000, "nested too deeply"),
        ("[" * 20 + "1" + "]" * 20, "nested too deeply"),
        (" " * 1_000_001, "the limit is 1,000,000"),
        ({"distill": {"epochs": True}}, "distill.epochs"),
        ({"gates": {"min_accuracy": 90}}, "gates.min_accuracy"),
        ({"teacher": {"model": "lenet5", "pretrained": True}}, "can be pretrained"),
        ({"teacher": {"model": "timm:resnet18", "pretrained": True, "epochs": 1}}, "one origin"),
        ({"student": {"model": "cifar_resnet9"}}, "6n\\+2"),
        ({"student": {"model": "auto"}}, "needs gates"),
        ({"sweep": {"seed": list(range(40)), "distill.epochs": list(range(1, 40))}}, "sweep cells"),
        *(({"name": name}, "name: A name is one folder") for name in ("../x", "..", "/tmp/x", "a\\b", "", "a\nb")),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_their_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_overrides_are_json_or_text(read):
    overrides = dict(map(parse_override, ["distill.epochs=3", "student.model=lenet5", "data.image_size=[16, 24]"]))
    spec = read({}, **overrides).cells[""]
    assert (spec.distill.epochs, spec.student.model, spec.data.image_size) == (3, "lenet5", [16, 24])


def test_a_sweep_is_every_combination(read):
    cells = read({"sweep": {"seed": [0, 1], "distill.temperature": [2, 4]}}).cells.values()
    assert {(spec.seed, spec.distill.temperature) for spec in cells} == {(0, 2), (0, 4), (1, 2), (1, 4)}


def test_the_schema_describes_every_setting():
    for name, block in Spec.model_json_schema()["$defs"].items():
        assert [key for key, about in block["properties"].items() if "description" not in about] == [], name
