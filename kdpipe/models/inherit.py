"""Starts a smaller network from a part of a larger one's weights."""

from kdpipe.models.network import Network


def inherit(student: Network, teacher: Network) -> bool:
    """A student that is the teacher less some blocks or units takes the weights of the rest. Returns whether it is."""
    own, its = student.body.state_dict(), teacher.body.state_dict()
    parts = {
        key: its[key][tuple(map(slice, own[key].shape[:2]))]
        for key in own
        if key in its and its[key].ndim == own[key].ndim
    }
    fits = student.size == teacher.size and all(key in parts and parts[key].shape == own[key].shape for key in own)
    # Queries, keys and values share one matrix, whose first rows would be no thinner attention.
    fits = fits and all(own[key].shape == its[key].shape for key in own if "qkv" in key or "in_proj" in key)
    if fits:
        student.body.load_state_dict(parts)
    return fits
