"""Makes project.tar.xz: photos, two specs, and the store and runs that kdpipe 0.1.0 (commit bd753d2) wrote for them.

The archive stands for what users have on their disks, so it is never made again with newer code. It was made by

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/released/make.py

Logs, locks and the cache of checksums are left out. The only paths inside are under /tmp/project, where it ran.
"""

import json
import os
import sys
import tarfile
from pathlib import Path

import kdpipe

HERE, PROJECT = Path(__file__).parent, Path("/tmp/project")
SPEC = {
    "data": {"path": "photos", "augment": True},
    "teacher": {"model": "lenet5_half", "epochs": 20, "batch_size": 16},
    "student": {"model": "mlp_20"},
    "distill": {"epochs": 20, "batch_size": 16, "views": 2},
    "baseline": False,
    "export": {"int8": False},
}
SPECS = {"spec": SPEC, "int8": SPEC | {"export": {"int8": True}}}


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if {"logs", "locks", "digests.json"} & set(Path(member.name).parts) else member


if __name__ == "__main__":
    sys.path.append(str(HERE.parent))
    from helpers import photos

    os.environ |= {"KDPIPE_DEVICE": "cpu", "KDPIPE_FLOAT32": "1"}
    PROJECT.mkdir()
    photos(PROJECT / "photos", count=40, side=12)
    for name, spec in SPECS.items():
        (PROJECT / f"{name}.json").write_text(json.dumps(spec))
        assert kdpipe.run(PROJECT / f"{name}.json").status == "ok"
    with tarfile.open(HERE / "project.tar.xz", "w:xz") as archive:
        archive.add(PROJECT, "project", filter=anonymous)
