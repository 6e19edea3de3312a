import json
import os
import pty
import subprocess

import pytest
from helpers import KDPIPE, command


def test_the_quickstart_passes_through_every_stage(tmp_path):
    assert command("init", cwd=tmp_path).returncode == 0
    shorter = ["--set=distill.epochs=2", "--set=teacher.epochs=1", "--set=finetune.epochs=1"]
    done = command("run", "spec.json", "--json", *shorter, "--set=teacher.model=cifar_resnet8", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (0, "ok")
    expected = "data teacher finetune targets init distill baseline evaluate export quantize latency report"
    assert set(expected.split()) <= {stage["name"] for stage in result["stages"] if stage["state"] == "ran"}
    assert result["accuracy"]["onnx"] > 0.7
    assert "\x1b" not in done.stderr
    assert sum(path.stat().st_size for path in (tmp_path / "fashion-mnist").iterdir()) < 5e6


def test_init_writes_a_spec_and_its_schema_but_overwrites_nothing(project):
    assert command("init", "photos", "--spec", "new.json", cwd=project).returncode == 0
    spec = json.loads((project / "new.json").read_bytes())
    assert spec["data"] == {"path": "photos"}
    assert "distill" in json.loads((project / spec["$schema"]).read_bytes())["properties"]
    assert command("init", "photos", cwd=project).returncode == 2


@pytest.mark.parametrize(
    ("arguments", "code", "status"),
    [
        (["spec.json"], 0, "ok"),
        (["spec.json", "--set", "gates.max_size_mb=0.001"], 3, "gate_missed"),
        (["spec.json", "--set", "distill.epochs=0"], 2, "invalid"),
        (["spec.json", "--set", "nonsense"], 2, "invalid"),
        (["spec.json", "--wrong"], 2, "invalid"),
        (["missing.json"], 2, "invalid"),
    ],
)
def test_json_is_one_object_whatever_happens(project, arguments, code, status):
    done = command("run", "--json", *arguments, cwd=project)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (code, status)


def test_what_the_commands_show(project):
    def shown(*arguments):
        done = command(*arguments, cwd=project)
        assert done.returncode == 0, done.stderr
        return " ".join(done.stdout.split())

    assert shown("run", "spec.json").endswith(str(project / "runs/spec/bundle/student.onnx"))
    assert "distill cached" in shown("status")
    assert "schedule.epochs: 4 -> 9" in shown("plan", "spec.json", "--set", "distill.epochs=9")
    assert shown("predict", "spec.json", "photos/red/red1.png").startswith("photos/red/red1.png red ")
    assert "120 colour images in 3 classes" in shown("inspect", "photos")
    assert shown("gc") == "Nothing to delete."


def test_a_terminal_gets_a_progress_bar(project):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    arguments = [*KDPIPE, "run", "spec.json", "--force", "data", "--until", "data"]
    subprocess.run(arguments, cwd=project, stderr=terminal, env=environment, check=True)
    assert "━" in os.read(screen, 65536).decode(errors="replace")
