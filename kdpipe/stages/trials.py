"""Quick stages that find out, by running a model or method, which files it reads."""

import itertools
from collections.abc import Iterator
from dataclasses import field, replace
from pathlib import Path
from typing import TypeVar

from kdpipe.errors import KdpipeError
from kdpipe.pipeline.stage import StageKind, numbered
from kdpipe.planning.context import Planning, Steps
from kdpipe.record import Nothing, Record
from kdpipe.specs.user_code import UNREADABLE, Read, file_token


class TrialSettings(Record, kw_only=True):
    reads: dict[str, str] = field(default_factory=dict)
    """The digests of those files, once any has changed."""


class TrialFacts(Record, kw_only=True):
    reads: list[tuple[str, list[Read]]]
    """For each of the user's models and methods."""
    published: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each published model, the digests of its downloaded files by path."""


Settings = TypeVar("Settings", bound=TrialSettings)
Facts = TypeVar("Facts", bound=TrialFacts)


def stage_names(name: str) -> Iterator[str]:
    return (numbered(name, position) for position in itertools.count())


def plan_trial(
    planning: Planning, kind: StageKind[Settings, Nothing, Facts], settings: Settings, names: Iterator[str]
) -> Steps[Facts]:
    """While the files have changed since the stage was built, it is planned again with their digests in its key."""
    files = planning.files
    while True:
        yield (stage := planning.stage(kind, settings, Nothing(), next(names)))
        now, changed = dict(settings.reads), []
        for owner, read in ((owner, read) for owner, reads in stage.facts.reads for read in reads):
            path = str(read.path(Path(files.paths[file_token(owner)])))
            digest = now[f"{file_token(owner)}/{read.name}"] = files.digest(path, required=False)
            changed += [path] * (digest != read.digest)
        for model, downloads in stage.facts.published.items():
            for path, before in downloads.items():
                if (digest := files.store.digests.of(path)) == UNREADABLE:
                    digest = files.published.get(model, {}).get(path, before)
                if digest != before:
                    now[before], changed = digest, [*changed, path]
        if not changed:
            files.remember_published(stage.facts.published)
            return stage.facts
        if now == settings.reads:
            raise KdpipeError(f"{changed[0]} changed during the run. Run again with --force {kind.names[0]}.")
        settings = replace(settings, reads=now)
