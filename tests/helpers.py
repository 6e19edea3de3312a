"""Small data sets, specs and real processes for the tests."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from kdpipe.driver.command import Command
from kdpipe.facts.models import Blueprint
from kdpipe.facts.training import NetworkFacts
from kdpipe.job import Job
from kdpipe.pipeline.builder import Builder
from kdpipe.pipeline.display import Display
from kdpipe.pipeline.request import Request
from kdpipe.pipeline.store import Store
from kdpipe.pipeline.worker import job_for
from kdpipe.record import Built, from_json, to_json
from kdpipe.specs.load import load

CLASSES = ("blue", "green", "red")
KDPIPE = [sys.executable, "-m", "kdpipe"]


def picture(label, seed, side=24):
    """Smooth random blobs, tinted by class: easy to learn, and no two alike."""
    random = np.random.default_rng([CLASSES.index(label), seed])
    blobs = Image.fromarray(random.integers(0, 170, (6, 6, 3), np.uint8)).resize((side, side), Image.BICUBIC)
    tint = np.zeros(3, int)
    tint[2 - CLASSES.index(label)] = 70
    return Image.fromarray((np.asarray(blobs) + tint).clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def photos(root, count=40, side=24, start=0, classes=CLASSES):
    for label in classes:
        for seed in range(start, start + count):
            save(picture(label, seed, side), root / label / f"{label}{seed}.png")
    return root


def merged(base, changes):
    both = {k: merged(base[k], v) for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | changes | both


SPEC = {
    "data": {"path": "photos", "augment": True},
    "teacher": {"model": "cifar_resnet8", "epochs": 3, "batch_size": 16},
    "student": {"model": "lenet5_half"},
    "distill": {"epochs": 4, "batch_size": 16, "views": 2},
    "export": {"int8": False},
}


def write_spec(folder, teacher=None, **changes):
    spec = merged(SPEC, changes) | ({"teacher": teacher} if teacher else {})
    (folder / "spec.json").write_text(json.dumps(spec))
    return folder / "spec.json"


def ran(result):
    assert result.status in ("ok", "gate_missed"), result.error
    return {stage.name for stage in result.stages if stage.state in ("ran", "resumed")}


def stage_folder(folder, name):
    """The newest build of a stage in a project's store."""
    return max(folder.glob(f".kdpipe/stages/{name}-*"), key=lambda path: (path / "manifest.json").stat().st_mtime_ns)


def facts(folder, name):
    return json.loads((stage_folder(folder, name) / "facts.json").read_bytes())


def built(folder, result, name):
    """The folder of one of a result's stages."""
    return folder / ".kdpipe/stages" / next(stage.id for stage in result.stages if stage.name == name)


def facts_of(folder, result, name):
    return json.loads((built(folder, result, name) / "facts.json").read_bytes())


def checkpoints(folder, stage):
    return sorted(folder.glob(f".kdpipe/partial/{stage}-*/scratch/step-*"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_of(spec):
    planned = Command(load(spec), Builder(Store(spec.parent / ".kdpipe"), [], Display(quiet=True)))
    planned.plan()
    return planned.runs[0]


def job_of(spec, name, folder):
    """A planned stage's job, to be run in this process."""
    run = run_of(spec)
    sent = json.dumps(to_json(Request.of(run.stages[name], run.store.root, run.files.paths)))
    return job_for(from_json(Request, json.loads(sent)), folder)


def bare_job(folder=Path(), **more):
    return Job(folder, folder, None, None, cache=folder / "cache", **more)


def saved_network(folder):
    """The network in a stage's folder."""
    from kdpipe.models.build import load

    return load(Built(folder, NetworkFacts), bare_job())


def weights_after_a_stop(task, spec, folder):
    """Runs a spec's distill stage again, stopping it in the middle of an epoch."""
    first = job_of(spec, "distill", folder)
    first.progress = lambda label, done, total: done > total // 2 and first.stopping.set()
    with pytest.raises(KeyboardInterrupt):
        task(first)
    assert task(job_of(spec, "distill", folder)).resumed_at_step > 0
    return (folder / "out/model.safetensors").read_bytes()


def start(*arguments, cwd, env=None, **options):
    environment = os.environ | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*KDPIPE, *map(str, arguments)], cwd=cwd, env=environment, **pipes, **options)


def command(*arguments, cwd, **options):
    process = start(*arguments, cwd=cwd, **options)
    out, err = process.communicate(timeout=240)
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def network(model, side=24, seed=0):
    """A fresh built-in one, of three classes."""
    from kdpipe.models.build import build

    return build(Blueprint(model, 3, 3, [side, side], [0.5], [0.3]), bare_job(), seed=seed)
