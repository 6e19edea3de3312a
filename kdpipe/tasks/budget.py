"""Finds out, before any training, which students could meet the gates."""

from kdpipe.device.predict import Classifier, hardware
from kdpipe.export import bundle, onnx_file, quantizer
from kdpipe.files import Json
from kdpipe.job import Job
from kdpipe.models.describe import settle


def time_candidates(job: Job) -> Json:
    """Exports and times each candidate student, untrained. The files stay, to be timed on a device too."""
    wishes = job.settings["candidates"]
    interface = onnx_file.Interface.unnamed(job.settings["classes"], job.settings["interface"])

    def measure(number: int, wish: Json) -> Json:
        network, _ = settle("student", wish, job)
        files = {"float": onnx_file.export(network, interface)}
        if job.settings["other_precision"] == "fp16":
            files["fp16"] = onnx_file.to_fp16(files["float"])
        elif job.settings["other_precision"]:
            model = Classifier(files["float"])
            simple, feeds = quantizer.simplified(files["float"], job.scratch), [model.feed(model.synthetic_frames(1))]
            files["int8"] = quantizer.for_delivery(simple, feeds, quantizer.Recipe(), job.scratch)
        measured = {}
        for precision, content in files.items():
            (job.out / f"candidate-{number:02}-{precision}.onnx").write_bytes(content)
            measured[precision] = {"size_mb": len(content) / 1e6, **Classifier(content, threads=1).latency(0.3)}
        return {"model": wish["model"], "size": wish["size"], "files": measured}

    candidates = []
    for number, wish in enumerate(wishes):
        job.progress("timing candidates", number, len(wishes))
        candidates.append(job.once(f"candidate-{number}", lambda: measure(number, wish)))  # noqa: B023
    bundle.copy_script(job.out)
    return {"hardware": hardware(), "candidates": candidates}
