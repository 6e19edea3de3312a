"""Starts a smaller network from a part of a larger one's weights."""

from kdpipe.models.network import Network


def inherit(student: Network, teacher: Network) -> bool:
    """A student that is the teacher less some blocks or units takes the weights of the rest. Returns whether it is."""
    student_state, teacher_state = student.body.state_dict(), teacher.body.state_dict()
    parts = {
        key: teacher_state[key][tuple(map(slice, student_state[key].shape[:2]))]
        for key in student_state
        if key in teacher_state and teacher_state[key].ndim == student_state[key].ndim
    }
    fits = student.size == teacher.size and all(
        key in parts and parts[key].shape == student_state[key].shape for key in student_state
    )
    # Queries, keys and values share one matrix, whose first rows would be no thinner attention.
    fits = fits and all(
        student_state[key].shape == teacher_state[key].shape
        for key in student_state
        if "qkv" in key or "in_proj" in key
    )
    if fits:
        student.body.load_state_dict(parts)
    return fits
