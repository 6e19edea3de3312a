"""Training objectives, one a file. The names here are those that a user's own method needs."""

from kdpipe.data.batch import Batch
from kdpipe.methods.base import Losses, Method

__all__ = ["Batch", "Losses", "Method"]
