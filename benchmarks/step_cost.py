"""What a method's step costs, against a bare step of the networks that it must run.

    python benchmarks/step_cost.py CIFAR100 RESNET56_WEIGHTS OUT

It takes the arguments and the store of methods.py. The bare step has its batch ready, runs the same modules, a live
teacher and helper networks included, sums their outputs for a loss, and uses the same optimisers. The two alternate,
and the median of the pairs' ratios is shown, since a machine's speed drifts.
"""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from methods import ROWS, SMALL_TEACHER, base_spec, parser_for

import kdpipe
from kdpipe.data.feed import Feed
from kdpipe.models.build import load
from kdpipe.pipeline.request import Request
from kdpipe.pipeline.resources import Resources
from kdpipe.pipeline.worker import job_for, keep_freed_memory
from kdpipe.tasks.fitting import fresh, training_images
from kdpipe.tasks.student import assemble
from kdpipe.training.frozen import FrozenTeacher
from kdpipe.training.machine import Machine
from kdpipe.training.step import Step

PAIRS = 25


def bare_losses(method, images, teacher):
    def losses(batch, progress):
        if teacher:
            teacher(images)
        tapped = method._tap(images) if hasattr(method, "fusions") else None
        outputs = [tapped.logits if tapped else method.network(images), *(each(images) for each in method.companions)]
        if hasattr(method, "booster"):
            outputs.append(method.booster(method._shared))
        if hasattr(method, "discriminator"):
            outputs += [method.discriminator(outputs[0].repeat(2, 1)) for _ in range(2)]
        if tapped:
            deeper, levels = None, [*tapped.maps[-len(method.pairs) :], tapped.features[..., None, None]]
            for fusion, level in zip(method.fusions, reversed(levels), strict=True):
                deeper, guess = fusion(level, deeper)
                outputs.append(guess)
        return {"sum": sum(output.mean() for output in outputs)}

    return losses


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def cost(job):
    settings, inputs, teacher = job.settings, job.inputs, None
    machine, images = Machine.of(job).for_cost(settings.workload.model.flops), training_images(inputs)
    schedule, views = settings.schedule, settings.views if inputs.targets else 0
    method, bare = (machine.place(assemble(job, fresh(job, settings, 0), machine)) for _ in range(2))
    bare.finish() if hasattr(bare, "master") else None  # without the rounding
    feed = Feed(images, settings.augmentation, schedule.batch_size, 0, machine.device, views)
    if inputs.targets and not views:
        frozen = FrozenTeacher(load(inputs.teacher[0], job), settings.workload.teachers[0], machine, images, 10**6, job)
        teacher = frozen.faithful if settings.pairs else frozen.fastest
    ready, progress = feed.batch(0, 0), torch.ones(())
    whole = replace(bare.updates()[-1], module=bare, losses=bare_losses(bare, ready.images(bare.network.size), teacher))
    bare.updates = lambda: [whole]
    step, bare_step = (Step(each.train(), schedule, machine, job.team) for each in (method, bare))

    def data(number):
        batch = feed.batch(0, number % feed.steps)
        batch.images(method.network.size)
        return method.teacher(batch) if views else batch.labels

    times = [
        (
            timed(lambda n=n: step(feed.batch(0, n % feed.steps), progress, 0.01)),
            timed(lambda: bare_step(ready, progress, 0.01)),
            timed(lambda n=n: data(n)),
        )
        for n in range(PAIRS + 2)
    ][2:]
    return statistics.median(a / b for a, b, _ in times), statistics.median(c / a for a, _, c in times)


def main():
    arguments = parser_for(__doc__).parse_args()
    spec, store = base_spec(arguments), arguments.out.absolute() / ".kdpipe"
    SMALL_TEACHER["epochs"] = arguments.epochs
    keep_freed_memory()
    print("| method | step against its networks | data handling |\n| --- | --- | --- |")
    with kdpipe.Session(progress=False) as session:
        for row in (row for row in arguments.only if "init" not in ROWS[row]):
            planned = session._command(spec, store, ROWS[row], session._hosts, Resources())
            planned.plan()
            run = planned.runs[0]
            if "targets" in run.stages:
                session.run(spec, store=store, out=arguments.out / "runs", overrides=ROWS[row], until="targets")
            stage = run.stages.get("distill_1") or run.stages["distill"]
            request = Request.of(stage, run.store.root, run.files.paths)
            with tempfile.TemporaryDirectory() as folder:
                print("| {} | {:.2f}x | {:.1%} |".format(row, *cost(job_for(request, Path(folder)))), flush=True)


if __name__ == "__main__":
    main()
