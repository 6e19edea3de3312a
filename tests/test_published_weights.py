"""Published weights are keyed by their content."""

import shutil

from helpers import write_spec
from safetensors.numpy import load_file, save_file
from small_hub import TEACHER, small_hub, weights_file

import kdpipe


def test_new_weights_get_a_new_key_which_outlives_the_librarys_cache(project, tmp_path, monkeypatch):
    for name, value in small_hub(tmp_path / "hub").items():
        monkeypatch.setenv(name, value)
    path = weights_file(tmp_path / "hub", TEACHER)

    def teacher(**changes):
        result = session.run(write_spec(project, {"model": f"timm:{TEACHER}"}, **changes), until="teacher")
        assert result.status == "ok", result.error
        return next((stage.id, stage.state) for stage in result.stages if stage.name == "teacher")

    with kdpipe.Session(progress=False) as session:
        first, _ = teacher()
        save_file({name: 2 * value for name, value in load_file(path).items()}, path)
        second, state = teacher()
        assert (second != first, state) == (True, "ran")
        shutil.rmtree(tmp_path / "hub/cache")
        assert teacher() == teacher(student={"model": "lenet5"}) == (second, "cached")
