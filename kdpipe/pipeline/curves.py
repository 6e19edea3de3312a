"""Training curves for TensorBoard."""

import importlib.util
from pathlib import Path

from kdpipe.errors import InputError
from kdpipe.facts.training import Epoch
from kdpipe.pipeline.stage import AnyStage


class Curves:
    """Without a `folder` it writes nothing."""

    def __init__(self, folder: Path | None) -> None:
        if folder and not importlib.util.find_spec("tensorboard"):
            raise InputError('--tensorboard needs an extra: pip install "kdpipe[tensorboard]".')
        self.folder = folder

    def write(self, run: str, stage: AnyStage, history: list[Epoch]) -> None:
        """Adds the epochs that the stage's folder does not hold yet."""
        if not self.folder or not history:
            return
        from tensorboard.summary import Writer

        folder = self.folder / run / f"{stage.name}-{stage.key[:6]}"
        count = folder / "epochs.txt"
        if new := history[int(count.read_text() or 0) if count.exists() else 0 :]:
            writer = Writer(str(folder))
            for record in new:
                scalars = {f"loss/{name}": value for name, value in record.losses.items()}
                if record.val:
                    scalars |= {"val/top1": record.val.top1, "val/balanced_accuracy": record.val.balanced_accuracy}
                for tag, value in scalars.items():
                    writer.add_scalar(tag, value, record.epoch)
            writer.close()
            count.write_text(str(len(history)))
