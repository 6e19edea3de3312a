"""The stage that samples frames from video clips."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from kdpipe.data import video
from kdpipe.data.listing import VIDEO, short_name
from kdpipe.errors import InputError, KdpipeError, bullets, some
from kdpipe.facts.data import Noted
from kdpipe.files import file_digest
from kdpipe.job import Job
from kdpipe.record import Nothing
from kdpipe.stages.data import CLIPS, ClipsSettings
from kdpipe.tasks import implements


@implements(CLIPS)
def sample(job: Job[ClipsSettings, Nothing]) -> Noted:
    source, frames = job.settings.source, 0
    clips, damaged = {digest: path for digest, path, *_, form in source.rows if form == VIDEO}, dict[str, str]()

    def attempt(digest: str, work: Callable[[], int]) -> int:
        try:
            return work()
        except video.DamagedClipError as error:
            damaged[digest] = f"{short_name(clips[digest], source.root)}: {error}"
            (job.out / f"{digest}.zip").unlink(missing_ok=True)
            return 0

    def refuse_damaged() -> None:
        if damaged and not job.settings.skip_unreadable:
            advice = "Mend or remove them, or set data.skip_unreadable to true"
            raise InputError(
                bullets(f"{len(damaged)} of {len(clips)} clips cannot be read. {advice}:", damaged.values())
            )

    for digest, path in clips.items():  # most damage shows in the header, before the long work
        attempt(digest, partial(_streams, path))
    refuse_damaged()
    for done, (digest, path) in enumerate(clips.items()):
        job.progress("sampling clips", done, len(clips))
        frames += attempt(digest, partial(job.once, digest, int, partial(_sample, job, digest, path)))
        refuse_damaged()
    skipped = [f"Skipped {len(damaged)} unreadable clips: {some(damaged.values(), 3)}."] if damaged else []
    return Noted(notes=[f"{len(clips) - len(damaged)} video clips gave {frames} frames that differ.", *skipped])


def _streams(path: str) -> int:
    with video.opened(path) as container:
        return len(container.streams.video)


def _sample(job: Job[ClipsSettings, Nothing], digest: str, path: str) -> int:
    if file_digest(Path(path)) != digest:
        raise KdpipeError(f"{path} changed during the run.")
    return video.sample(path, job.out / f"{digest}.zip", job.settings.side, job)
