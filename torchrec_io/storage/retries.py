"""Which failures of a request are tried again, and how the others are told without credentials."""

from __future__ import annotations

import contextlib
import email.utils
import errno
import random
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote

from ..errors import printable

T = TypeVar("T")

ATTEMPTS = 9
FIRST_PAUSE = 0.1
MOST_WAIT = 600
"""The seconds that a request waits in all where a server says when to come back."""
_SILENT_WAIT = 30
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_MISTAKES = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, MemoryError, NameError),
    *(RuntimeError, TypeError, ValueError),
)
_KNOWN = {
    "botocore.exceptions.NoCredentialsError": PermissionError,
    "botocore.exceptions.PartialCredentialsError": PermissionError,
    "botocore.exceptions.ProfileNotFound": PermissionError,
    "botocore.exceptions.TokenRetrievalError": PermissionError,
    "botocore.exceptions.UnauthorizedSSOTokenError": PermissionError,
    "botocore.exceptions.ParamValidationError": ValueError,
    "google.auth.exceptions.DefaultCredentialsError": PermissionError,
    "google.auth.exceptions.RefreshError": PermissionError,
    "azure.core.exceptions.ClientAuthenticationError": PermissionError,
    "huggingface_hub.errors.OfflineModeIsEnabled": PermissionError,
}
# In Azure's URLs, what stands before the @ is the container.
_USER = re.compile(
    r"(?<=://)(?!(?:(?<=abfs://)|(?<=abfss://)|(?<=az://))[a-z\d$-]+@)" r"(?:[^/\s]*@|[^/\s:]*:(?!\d*/)[^\s@]*@)"
)
_QUERY = re.compile(r"(https?://[^?\s]*)\?(?:(?!::)[^\s'\"])*")
_BEARER = re.compile(r"(?<=Bearer )[^\s'\"]+")
_JITTER = random.SystemRandom()  # The global generator is the user's.


class Address(Protocol):
    url: str
    options: dict[str, Any]


class Changed(Exception):
    """A reply came from another version of the object, which has the size in `args[0]`, or None if it is gone."""


class BadStatus(OSError):
    """A reply that is no success, for requests that we make ourselves."""

    def __init__(self, status: int, headers: Mapping[str, str], words: str) -> None:
        super().__init__(f"HTTP {status} {words}".strip())
        self.status, self.headers = status, headers


def without_user(url: str) -> str:
    return _USER.sub("", url)


def shown(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", without_user(text))


def retrying(location: Address, request: Callable[[], T]) -> T:
    """The request's result, after up to `ATTEMPTS` tries. Calls may be nested, and their tries do not multiply.

    An error is of a built-in type, names the URL, has the traceback of the last try, and holds no credentials.
    """
    waited = 0.0
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return request()
        except Exception as error:
            if isinstance(error, Changed) or is_told(error):
                raise
            # A library's exception may carry the request, so only its scrubbed words are kept.
            kind, trace, asked = _kind(error), error.__traceback__, _asked_wait(error)
            name = "" if isinstance(error, BadStatus) else f"{type(error).__name__}: "
            cause, was_retried = _scrubbed(f"{name}{error}", location), hasattr(error, "was_retried")
        url = printable(shown(location.url))
        if kind is not ConnectionError or was_retried:
            break
        if (waited := waited + asked) > MOST_WAIT:
            cause = f"the server asks for a wait of {waited:.0f} s, and the limit is {MOST_WAIT}: {cause}"
            break
        if attempt == ATTEMPTS:
            cause = f"gave up after {ATTEMPTS} tries; the last: {cause}"
            break
        if asked > _SILENT_WAIT:
            warnings.warn(f"{url}: waiting {asked:.0f} s, as the server asks: {cause}", stacklevel=2)
        time.sleep(asked + FIRST_PAUSE * 2 ** (attempt - 1) * _JITTER.uniform(0.5, 1))
    told = kind(f"{url}: {cause}")
    vars(told)["is_told"] = True
    raise told.with_traceback(trace)


def is_told(error: BaseException | None) -> bool:
    """Whether `retrying` has raised it."""
    return hasattr(error, "is_told")


@contextlib.contextmanager
def retried_by_client() -> Iterator[None]:
    """What fails here has had the client's tries, and gets no more from `retrying`."""
    try:
        yield
    except Exception as error:
        vars(error)["was_retried"] = True
        raise


def status_of(error: BaseException) -> int:
    """The HTTP status behind any client's error, or 0."""
    return _reply(error)[0]


def _reply(error: BaseException) -> tuple[int, Mapping[str, str]]:
    if type(error.__cause__).__module__ == "aiohttp.http_exceptions":  # It gives a broken reply the status 400.
        return 0, {}
    for link in (error, error.__cause__):
        reply = getattr(link, "response", None)
        if isinstance(reply, dict) and (facts := reply.get("ResponseMetadata")):  # botocore's.
            return facts.get("HTTPStatusCode", 0), facts.get("HTTPHeaders", {})
        for holder, name in ((link, "status"), (reply, "status_code"), (link, "code")):
            if isinstance(status := getattr(holder, name, None), int) and 300 <= status < 600:
                return status, getattr(holder, "headers", None) or {}
    return 403 if str(error).startswith("Forbidden: ") else 0, {}  # gcsfs says no more.


def _kind(error: Exception) -> type[Exception]:
    """The built-in type to raise. `ConnectionError` is for what may pass."""
    if lasting := next((kind for kind in _LASTING if isinstance(error, kind)), None):
        return lasting
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS):
        return OSError
    if any(getattr(link, "retryable", None) is True for link in (error, error.__cause__)):  # Google's token server.
        return ConnectionError
    if status := status_of(error):
        if status >= 500 or status in (408, 425, 429) or "(RequestTimeout)" in str(error):
            return ConnectionError
        return FileNotFoundError if status in (404, 410) else PermissionError
    for path, kind in _KNOWN.items():
        module, _, name = path.rpartition(".")  # A client that has not been imported cannot have raised it.
        if any(isinstance(link, getattr(sys.modules.get(module), name, ())) for link in (error, error.__cause__)):
            return kind
    if isinstance(error, _MISTAKES):
        plain = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return next(kind for kind in plain if issubclass(kind, _MISTAKES) and "Unicode" not in kind.__name__)
    return ConnectionError


def _asked_wait(error: Exception) -> float:
    """The seconds in `Retry-After`, or in `RateLimit` once nothing is left of a quota."""
    headers = {name.lower(): value for name, value in _reply(error)[1].items()}
    if re.fullmatch(r"\d+(\.\d+)?", after := headers.get("retry-after", "").strip()):
        return float(after)
    if date := email.utils.parsedate_tz(after):
        return max(email.utils.mktime_tz(date) - time.time(), 0)
    spent = re.search(r"\br=0; ?t=(\d+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else 0


def _scrubbed(text: str, location: Address) -> str:
    def strings(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from strings(item)

    in_url = [*_USER.findall(location.url), location.url.partition("?")[2]]
    values = (*in_url, *strings(location.options))
    words = [word for value in values for word in (value, *re.split("[ :;@&=]", value))]
    text = _BEARER.sub("***", shown(text))
    for word in sorted({*words, *map(unquote, words)}, key=len, reverse=True):
        text = text.replace(word, "***") if len(word) > 5 else text
    return printable(text[:500])
