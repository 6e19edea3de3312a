"""Writes the folder that goes to the device. Nothing in it comes from the user's photos."""

import hashlib
import json
from pathlib import Path

import numpy as np

from kdpipe.device import predict

# As shares of the logits' range. One rounding that falls the other way moves an int8 file's logits visibly.
_TOLERANCES = {"float": 0.002, "fp16": 0.05, "int8": 0.1}


def copy_script(folder: Path) -> None:
    (folder / "predict.py").write_bytes(Path(predict.__file__).read_bytes())


def write_bundle(folder: Path, models: dict[str, bytes]) -> dict[str, str]:
    """`models` are by file name. Returns their checksums."""
    references = {}
    for name, content in models.items():
        (folder / name).write_bytes(content)
        if not name.endswith(".onnx"):  # predict.py runs no other
            continue
        model = predict.Classifier(content, threads=1)
        logits = model.run(model.synthetic_frames(), "logits")
        share = _TOLERANCES[model.metadata["architecture"].rpartition(" ")[2]]
        references[name] = {
            "sha256": hashlib.sha256(content).hexdigest(),
            "tolerance": share * max(1.0, float(np.ptp(logits))),
            "logits": logits.astype(float).round(5).tolist(),
        }
    (folder / "reference.json").write_text(json.dumps(references))
    (folder / "labels.txt").write_bytes("".join(f"{label}\n" for label in model.labels).encode())
    copy_script(folder)
    return {name: hashlib.sha256(content).hexdigest() for name, content in models.items()}
