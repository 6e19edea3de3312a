"""Errors whose message is all that a user needs."""

import difflib
import errno
from collections.abc import Iterable


class KdpipeError(Exception):
    """Something failed, and the message says what to do."""


class InputError(KdpipeError):
    """The spec, the data or the arguments are wrong. Running again unchanged will not help."""


class Interrupted(KeyboardInterrupt):
    """Raised for both SIGINT and SIGTERM, so that they unwind alike."""


def bullets(heading: str, lines: Iterable[str]) -> str:
    return "\n  - ".join([heading, *lines])


def some(names: Iterable[str], limit: int = 8) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


OUT_OF_MEMORY = "Out of memory. Close other programs, or lower batch_size or data.image_size."
_MEMORY_SIGNS = ("out of memory", "allocate memory", "bad_alloc", "could not create a primitive")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _MEMORY_SIGNS)


def explain(error: BaseException) -> str:
    """One message for any exception, with the remedy where the cause is the machine."""
    if isinstance(error, KdpipeError):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"The disk is full{where}. Free some space (`kdpipe gc` may help), or move the store with --store."
        if error.errno == errno.EROFS or isinstance(error, PermissionError):
            return f"Read-only or no permission{where}. Change the permissions, or choose another --store or --out."
    return f"{type(error).__name__}: {error}"
