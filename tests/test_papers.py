import importlib.util
import json
from pathlib import Path

import pytest
from helpers import photos

from kdpipe.specs.load import load

ROOT = Path(__file__).parent.parent
PAPERS = ROOT / "examples/papers"
_source = importlib.util.spec_from_file_location("papers", PAPERS / "run.py")
papers = importlib.util.module_from_spec(_source)
_source.loader.exec_module(papers)


def test_every_spec_is_run_by_the_command_and_named_in_the_results():
    assert {path.stem for path in PAPERS.glob("*.json") if not path.stem.startswith("teacher-")} == set(
        papers.EXPERIMENTS
    )
    page = (ROOT / "docs/results.md").read_text()
    assert [name for name in papers.EXPERIMENTS if f"`{name}`" not in page] == []


@pytest.mark.parametrize("path", sorted(PAPERS.glob("*.json")), ids=lambda path: path.stem)
def test_a_spec_is_valid(path, tmp_path):
    spec = json.loads(path.read_bytes())
    (tmp_path / spec["data"]["path"]).mkdir(parents=True)
    (tmp_path / spec.get("teacher", {}).get("weights", "unused")).touch()
    (tmp_path / path.name).write_bytes(path.read_bytes())
    assert load(tmp_path / path.name).name == path.stem


def test_a_subset_takes_the_first_images_of_each_class(tmp_path):
    for split in ("train", "test"):
        photos(tmp_path / "all" / split, count=3)
    few = papers.cut(tmp_path / "all", tmp_path / "few", train=2, test=None)
    assert sorted(path.name for path in (few / "train/red").iterdir()) == ["red0.png", "red1.png"]
    assert (len(list(few.glob("train/*/*"))), len(list(few.glob("test/*/*")))) == (6, 9)
