"""Finds out, before any training, which students could meet the gates."""

from functools import partial

from kdpipe.device.predict import Classifier, hardware
from kdpipe.export import bundle, quantizer
from kdpipe.export.deliverable import Deliverable
from kdpipe.export.formats import format_named
from kdpipe.facts.delivery import Candidate, Timing
from kdpipe.facts.models import ModelRequest
from kdpipe.job import Job
from kdpipe.models.describe import settle
from kdpipe.record import Nothing
from kdpipe.stages.budget import BUDGET, BudgetFacts, BudgetSettings
from kdpipe.tasks import implements


@implements(BUDGET)
def time_candidates(job: Job[BudgetSettings, Nothing]) -> BudgetFacts:
    """Exports and times each candidate student, untrained. The files stay, to be timed on a device too."""
    settings = job.settings

    def measure(number: int, request: ModelRequest) -> Candidate:
        job.progress("timing candidates", number, len(settings.candidates))
        student = Deliverable.on_trial(settle("student", request, job).network, settings.interface)
        files = {"float": format_named("float").write(student)}
        if settings.other_precision == "int8":
            model = Classifier(files["float"])
            simple, feeds = quantizer.simplified(files["float"], job.scratch), [model.feed(model.synthetic_frames(1))]
            files["int8"] = quantizer.for_delivery(simple, feeds, quantizer.Recipe(), job.scratch)
        elif settings.other_precision:
            files[settings.other_precision] = format_named(settings.other_precision).write(student)
        measured = {}
        for precision, content in files.items():
            (job.out / f"candidate-{number:02}-{precision}.onnx").write_bytes(content)
            measured[precision] = len(content) / 1e6, Timing(**Classifier(content, threads=1).latency(0.3))
        return Candidate(request.model, student.network.blueprint.size, measured)

    requests = enumerate(settings.candidates)
    candidates = [job.once(f"candidate-{n}", Candidate, partial(measure, n, request)) for n, request in requests]
    bundle.copy_script(job.out)
    return BudgetFacts(hardware(), candidates)
