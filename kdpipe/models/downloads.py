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
        if any(getattr(getattr(each, "response", None), "status_code", None) in (401, 403, 404) for each in causes):
            raise InputError(f"The hub does not offer {what}. Check the name, and your access. {reason}") from error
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


def _is_network_error(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError) or type(error).__name__ == "LocalEntryNotFoundError":
        return True
    return any(kind.__module__.startswith(_HTTP_CLIENTS) for kind in type(error).__mro__)
