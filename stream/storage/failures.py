"""What a failure of a store, a server or the hub means: a refusal, or something that may pass."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from json import JSONDecodeError

from stream.errors import Stopped, StreamError

REPLACED = "it was replaced while being read"

# By name, since their libraries may not be installed. They are raised before any request is sent.
_HOPELESS = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "ParamValidationError",
    "OfflineModeIsEnabled",
    "NotImplementedError",
}
# S3 gives these the status of a refusal, though sending the same request again cures them.
_PASSING_S3_CODES = {"RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "OperationAborted"}


class Refused(OSError):
    """A failure that trying again would not cure."""


class Busy(OSError):
    """The server is there, and cannot serve the request for now. It asks to be left alone for `seconds`."""

    seconds = 0.0


def failure_of(status: int, headers: Mapping[str, str], message: str) -> Refused | Busy:
    """The error for an answer with this HTTP status."""
    if status < 500 and status not in (408, 429):
        return Refused(message)
    busy = Busy(message)
    headers = {name.lower(): value for name, value in headers.items()}
    busy.seconds = max(_retry_after(headers), _quota_reset(headers))
    return busy


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
        return float(value)
    # A date is compared with the server's own clock, since ours may differ from it.
    due, now = _date(value), _date(headers.get("date", "")) or datetime.now(UTC)
    return (due - now).total_seconds() if due else 0


def _quota_reset(headers: Mapping[str, str]) -> float:
    """The hub sends `RateLimit: "api";r=0;t=200`: no requests remain for 200 seconds. It does so while some do, too."""
    quotas = [dict(re.findall(r";\s*([rt])\s*=\s*([0-9]+)", each)) for each in headers.get("ratelimit", "").split(",")]
    return max((float(quota.get("t", 0)) for quota in quotas if quota.get("r") == "0"), default=0)


def _date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC)
    return None


@contextmanager
def os_errors() -> Iterator[None]:
    """Turn whatever a store's library raises into an OSError of one line, which shows no URL's query."""
    try:
        yield
    except (StreamError, Stopped, MemoryError, Refused, Busy):
        raise
    except Exception as error:
        raise _translated(error) from None


def _translated(error: Exception) -> OSError:
    """Never a BrokenPipeError, which the command takes for its own closed stdout."""
    message = re.sub(r"\?\S+", "", " ".join(str(error).split())) or type(error).__name__
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(message if message.startswith("not found") else f"not found ({message})")
    if answer := _answer(error) or _answer(error.__cause__):
        return failure_of(*answer, message)
    is_bad_request = isinstance(error, ValueError) and not isinstance(error, JSONDecodeError)
    # gcsfs reports a 403 as a plain OSError.
    is_forbidden = isinstance(error, PermissionError) or message.startswith("Forbidden")
    return (Refused if is_bad_request or is_forbidden or type(error).__name__ in _HOPELESS else OSError)(message)


def _answer(error: BaseException | None) -> tuple[int, Mapping[str, str]] | None:
    """The HTTP status and headers that an error of botocore, the hub's client or gcsfs holds."""
    response = getattr(error, "response", None)
    if isinstance(response, dict) and (facts := response.get("ResponseMetadata", {})).get("HTTPStatusCode"):
        # An upload's last request can fail after its status of 200 has been sent.
        may_pass = response.get("Error", {}).get("Code") in _PASSING_S3_CODES or facts["HTTPStatusCode"] == 200
        return 503 if may_pass else facts["HTTPStatusCode"], facts.get("HTTPHeaders", {})
    if response is not None and hasattr(response, "status_code"):
        return response.status_code, response.headers
    if type(error).__name__ == "HttpError" and str(code := getattr(error, "code", "")).isdigit():
        return int(code), {}
    return None
