"""Runs a spec from an empty store, and prints its time, peak memory and scores.

python benchmarks/measure.py PHOTOS_OR_SPEC [--set KEY=VALUE]... [--keep FOLDER]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def watched(command):
    """The command's output, its seconds, and the peak of its processes' summed resident memory in GB."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - started
        output.seek(0)
        return output.read(), seconds, peak / 1e9


def measure(source, settings, folder):
    spec = source
    if source.suffix != ".json":
        spec = folder / f"{source.stem}.json"
        spec.write_text(json.dumps({"data": {"path": str(source.absolute())}}))
    command = [sys.executable, "-m", "kdpipe", "run", spec, "--json", "--store", folder / ".kdpipe"]
    command += ["--out", folder / "runs" / spec.stem, *(f"--set={setting}" for setting in settings)]
    output, seconds, memory = watched(command)
    result = json.loads(output)
    print(f"{result['status']} in {seconds:.0f} s, peak memory {memory:.2f} GB")
    print("stages:", ", ".join(f"{stage['name']} {stage['seconds']:.0f}" for stage in result["stages"]))
    for key in ("recipe", "accuracy", "latency_ms", "notes"):
        print(f"{key}:", json.dumps(result[key], indent=1))
    if result["status"] == "ok":
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        print(f"again, cached: {time.perf_counter() - started:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--keep", type=Path, help="a new folder to keep the store and the outputs in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.keep:
            arguments.keep.mkdir(parents=True)
        measure(arguments.source, arguments.set, arguments.keep or Path(scratch))


if __name__ == "__main__":
    main()
