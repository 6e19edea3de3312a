"""The commands: parse, call, print."""

import json
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kdpipe import __version__, api, finished, starter, summary
from kdpipe.errors import KdpipeError
from kdpipe.results import Result
from kdpipe.specs.load import parse_override
from kdpipe.specs.methods import describe_methods

EXIT_STATUS = {"ok": 0, "failed": 1, "invalid": 2, "gate_missed": 3, "interrupted": 130}

_json = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else, on standard output."
)
_store = click.option("--store", metavar="DIR", help="The cache of stages.  [default: .kdpipe beside the spec]")
_devices = click.option("--devices", default=1, metavar="N", help="Share each stage among N GPUs or CPU processes.")
_set = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    callback=lambda _, __, values: dict(map(parse_override, values)),
    help="Change a setting, such as distill.epochs=5.",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kdpipe")
def kdpipe() -> None:
    """From a folder of images to a small, fast, verified ONNX classifier.

    Start with `kdpipe init PHOTOS`, then `kdpipe run spec.json`.
    """


def _finish(result: Result, as_json: bool, show: Callable[[Result], None]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # the work is over: a late signal must not garble its result
        signal.signal(number, signal.SIG_IGN)
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        show(result)
    summary.trouble(result)
    return EXIT_STATUS[result.status]


@kdpipe.command()
@click.argument("spec")
@_json
@_store
@click.option("--out", metavar="DIR", help="Where the bundle and report go.  [default: runs/NAME beside the spec]")
@_set
@click.option("--until", metavar="STAGE", help="Stop after this stage.")
@click.option("--force", metavar="STAGE", multiple=True, help="Build this stage again, and all that follows from it.")
@click.option("--workers", default=1, metavar="N", help="Run N stages side by side, dividing cores and GPUs.")
@click.option("--scheduler", metavar="URL", help="Share the graph with other machines, through this luigid.")
@_devices
@click.option("--nodes", default=1, metavar="N", help="Machines that share each stage; the others run `kdpipe join`.")
@click.option("--master", metavar="HOST:PORT", help="Where the other nodes reach this one.")
@click.option("--tensorboard", metavar="DIR", help="Also write the training curves there.")
def run(spec: str, as_json: bool, **options: Any) -> int:
    """Build what is missing, and deliver the model. The same command resumes an unfinished run."""
    return _finish(api.run(spec, **options), as_json, summary.run)


@kdpipe.command()
@click.argument("spec")
@_json
@_store
@_set
@_devices
def plan(spec: str, as_json: bool, **options: Any) -> int:
    """Show the recipe, what is cached, what will run and why. Reads the data if it is new."""
    return _finish(api.plan(spec, **options), as_json, summary.plan)


@kdpipe.command()
@click.argument("spec", default="spec.json")
@_json
@_store
@_set
def status(spec: str, as_json: bool, **options: Any) -> int:
    """Show which stages are done, running or resumable. Builds nothing."""
    return _finish(api.status(spec, **options), as_json, summary.plan)


@kdpipe.command()
@click.argument("spec")
@click.option("--count", default=50, show_default=True, metavar="N", help="How many images to pick.")
@_json
@_store
@_set
def label(spec: str, as_json: bool, **options: Any) -> int:
    """Pick the unlabelled images most worth a label. Writes to-label.csv and to-label.html beside the spec."""
    return _finish(api.label(spec, **options), as_json, summary.picked)


@kdpipe.command()
@click.argument("folder", required=False)
@click.option("--spec", default="spec.json", show_default=True, help="The file to write.")
def init(folder: str | None, spec: str) -> None:
    """Write a spec for the images in FOLDER or, without one, the quickstart."""
    quoted = subprocess.list2cmdline([spec]) if sys.platform == "win32" else shlex.quote(spec)
    print(f"Wrote {starter.init(folder, spec)}. Next: kdpipe run {quoted}")


@kdpipe.command()
@click.argument("path")
@_json
@_set
def inspect(path: str, as_json: bool, overrides: dict[str, Any]) -> None:
    """Show what kdpipe understands of the data at PATH: classes, splits, sizes and problems."""
    facts = api.inspect(path, overrides)
    print(json.dumps({"status": "ok", **facts})) if as_json else summary.data(facts)


@kdpipe.command()
@click.argument("model")
@click.argument("images", nargs=-1, required=True, type=Path)
def predict(model: str, images: tuple[Path, ...]) -> int:
    """Classify files and folders. MODEL is a spec, an output folder or an ONNX file."""
    from kdpipe.device.predict import print_predictions

    return 2 if print_predictions(finished.open_model(model), list(images)) else 0


@kdpipe.command()
@click.argument("spec", required=False)
@_store
@click.option("--delete", is_flag=True, help="Delete what is listed.")
@click.option("--unfinished", is_flag=True, help="Also give up on interrupted and failed runs.")
def gc(spec: str | None, store: str | None, delete: bool, unfinished: bool) -> None:
    """List the stored stages that no run needs any more."""
    garbage = api.gc(store or spec or ".kdpipe", delete=delete, unfinished=unfinished)
    for item in garbage:
        print(f"{item.bytes / 1e6:9.1f} MB  {item.path}")
    size = f"{len(garbage)} items, {sum(item.bytes for item in garbage) / 1e6:.1f} MB"
    print("Nothing to delete." if not garbage else f"Deleted {size}." if delete else f"--delete would remove {size}.")


@kdpipe.command()
@_json
def methods(as_json: bool) -> None:
    """List the distillation methods, with their settings."""
    listed = describe_methods()
    print(json.dumps({"status": "ok", "methods": listed})) if as_json else summary.methods(listed)


@kdpipe.command()
@click.argument("runs", nargs=-1, required=True)
@_json
@click.option("--out", default="comparison", show_default=True, metavar="DIR", help="Where the page, CSV and JSON go.")
def compare(runs: tuple[str, ...], as_json: bool, out: str) -> None:
    """Compare finished RUNS: specs, or the output folders of runs and sweeps."""
    compared = finished.compare(runs, out)
    print(json.dumps({"status": "ok", **compared})) if as_json else summary.comparison(compared, compared["report"])


@kdpipe.command()
@click.argument("store", type=click.Path(file_okay=False, path_type=Path))
@click.option("--node", type=click.IntRange(1), required=True, help="This machine's number; the run's own is 0.")
def join(store: Path, node: int) -> None:
    """Lend this machine's devices to a run with --nodes, until that run ends."""
    from kdpipe.pipeline import ranks

    ranks.follow(store.absolute(), node)


def main(arguments: list[str]) -> int:
    try:
        return kdpipe.main(arguments, "kdpipe", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        result = Result("invalid", error=error.format_message())
    except (KdpipeError, OSError, MemoryError) as error:
        result = Result("ok").ended_by(error)
        summary.trouble(result)
    if "--json" in arguments:
        print(json.dumps(result.to_json()))
    return EXIT_STATUS[result.status]
