import os
import shutil

import pytest
from helpers import photos, write_spec
from hypothesis import settings

import kdpipe

# Two test processes share the cores, and threads that outnumber the cores are many times slower.
os.environ |= {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1", "KDPIPE_DEVICE": "cpu"}
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def session():
    with kdpipe.Session(progress=False) as opened:
        yield opened


@pytest.fixture(scope="session")
def finished(session, tmp_path_factory):
    """A project that has been run to the end. Tests only read it."""
    folder = tmp_path_factory.mktemp("finished")
    photos(folder / "photos")
    result = session.run(write_spec(folder))
    assert result.status == "ok", result.error
    return folder


@pytest.fixture
def project(finished, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(finished, tmp_path / "project")
