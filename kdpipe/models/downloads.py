"""Tells a name that does not exist, a failed download and a file that does not load apart."""

import contextlib
import errno
from collections.abc import Iterator

from kdpipe.errors import InputError, KdpipeError

_HTTP_CLIENTS = ("httpx", "httpcore", "requests", "urllib", "http.", "socket", "ssl")


@contextlib.contextmanager
def fetching(what: str) -> Iterator[None]:
    try:
        yield
    except (KdpipeError, MemoryError):
        raise
    except Exception as error:  # each HTTP client has errors of its own
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise
        causes = list(_causes(error))
        reason = f"({type(error).__name__}: {first_line(error)})"
        if any(type(each).__name__ == "GatedRepoError" for each in causes):
            raise InputError(
                f"The hub offers {what} only to those who accept its terms. Accept them on the model's page, and "
                "sign in with `hf auth login`."
            ) from error
        if refusal := next((each for each in causes if _is_refusal(each, is_wrapped=each is not error)), None):
            advice = f"Check the name, and your access. ({first_line(refusal)})"
            raise InputError(f"The hub does not offer {what}. {advice}") from error
        if any(map(_is_network_error, causes)):
            raise KdpipeError(
                f"Could not download {what}. Check the connection and run again, or set teacher.model and "
                f"student.model to models that are on this machine. {reason}"
            ) from error
        raise KdpipeError(
            f"Could not load {what}. If the downloaded file is damaged, delete it from the library's cache. {reason}"
        ) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_refusal(error: BaseException, is_wrapped: bool) -> bool:
    """A bare 404 that the hub's client has wrapped came from something other than the hub."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_bare = is_wrapped and not type(error).__name__.endswith("NotFoundError")
    return status in (401, 403) or (status == 404 and not is_bare)


def _is_network_error(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError) or type(error).__name__ == "LocalEntryNotFoundError":
        return True
    return any(kind.__module__.startswith(_HTTP_CLIENTS) for kind in type(error).__mro__)
