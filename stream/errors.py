"""The exception tree, and the wording that messages share."""

import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

# Quoted text comes from the data, and stays as it is.
_FLAG = re.compile(
    r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?<![^\s(])(?P<flag>--[a-z][a-z-]*|-o)"
    r"(?: (?P<value>skip|all|last|chosen|auto|fastokens|builtin|sequential|(?<=pass --ignore-fields )\w+(?:\.\w+)?"
    r"|(?<=--overlong )(?:split|truncate|drop)|(?<=--take )(?:sample|start)"
    r"|(?<=--train-on )pairs|(?<=--loss-weights )(?:data|record)"
    r"|(?<=--txt-record )(?:file|line|paragraph)"
    r"|(?<=--validation-by )record|(?<=--shape )(?:text|completion|alpaca|messages|input_ids))"
    r"| (?P<quoted>(?:(?<=-field )|(?<=--exclude ))'[^']*'))?(?![\w/-])"
)
_names_keywords = True


class StreamError(Exception):
    """Any error that a user can cause. Its message is one printable line."""

    def __init__(self, message: str, place: str = "") -> None:
        super().__init__(printable(place + worded(message)))


class SettingsError(StreamError):
    """An option, tokenizer or template that cannot be used."""


class DataError(StreamError):
    """Input that cannot be read, or output that cannot be written. `file` and `line` give the place, if known."""

    def __init__(
        self, message: str, file: str | None = None, line: int | None = None, unit: str = "line", *, lead: str = ""
    ) -> None:
        place = ("" if file is None else f"{file}: ") + ("" if line is None else f"{unit} {line}: ")
        super().__init__(message, lead + place)
        self.file = file
        self.line = line
        # The options that the message names, each as "overlong" or as "ignore_fields NAME".
        self._options = [
            f"ignore_fields {field}" if field else name.replace("-", "_")
            for field, name in re.findall(r"--ignore-fields ([^\s;,]+)|--(?:no-)?([a-z-]+)", message)
        ]


class Stopped(Exception):
    """A run was asked to stop, and did. Only the code that asked sees this."""


class ResumeError(StreamError):
    """A folder or saved state that this run cannot continue."""


class FeedError(DataError, ResumeError):
    """A change to followed files after which a record could be lost or packed twice. Either kind of run may meet it."""


class BadRecord(Exception):
    """Why one record is left out. Stages turn it into a reject, so it never reaches a user.

    A fault stops the run unless bad records are skipped. Any other is left out because the data or the user says so.
    """

    def __init__(self, reason: str, detail: str, *, fault: bool = True, tokens: int = 0) -> None:
        self.reason = reason
        self.detail = detail
        self.fault = fault
        self.tokens = tokens


def mask_unclear(detail: str) -> BadRecord:
    """Why a record's mask cannot be established."""
    return BadRecord("mask-unclear", f"{detail}; --on-error skip leaves such records out")


def too_long(what: str, length: int, longest: int, tokens: int, *, fault: bool = True) -> BadRecord:
    """For a record of `tokens` in all, of which `what` cannot be cut."""
    choices = "pass --on-error skip to leave out just such records, or --overlong truncate or --overlong drop"
    advice = f"; {choices}, or start anew with a larger --pack-size; `streampack lengths` shows what each loses" * fault
    return BadRecord(
        "overlong", f"{what} has {length} tokens, and a bin holds {longest}{advice}", fault=fault, tokens=tokens
    )


def unless_ignored(key: str) -> str:
    return f"if {key!r} means something else here, pass --ignore-fields {key}"


def options_named_by(error: DataError) -> list[str]:
    return error._options


def speak_of_flags() -> None:
    """Messages in this process are for a user of the command."""
    global _names_keywords
    _names_keywords = False


def speaks_of_flags() -> bool:
    return not _names_keywords


def worded(message: str) -> str:
    """Messages are written with flags, such as `--on-error skip`. In Python they name keywords: `on_error='skip'`."""
    return keywords_in(message) if _names_keywords else message


def keywords_in(message: str) -> str:
    def keyword(match: re.Match[str]) -> str:
        if match["flag"] is None:
            return match[0]
        name = "output" if match["flag"] == "-o" else match["flag"].removeprefix("--").replace("-", "_")
        if name.startswith("no_") and name not in ("no_bos", "no_eos"):
            return f"{name.removeprefix('no_')}=False"
        value = match["quoted"] or (match["value"] and repr(match["value"]))
        return f"{name}={value}" if value else name

    return _FLAG.sub(keyword, message)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name, list(known), 1, cutoff=0.5)
    return f"unknown {kind} {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")


def printable(text: str) -> str:
    """Spell out control characters, so that text from the data cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def excerpt(value: object, limit: int = 60) -> str:
    """A value from the data, short enough for a message."""
    text = repr(value[: limit + 1] if isinstance(value, str | list) else value)
    return text if len(text) <= limit else text[:limit] + "..."


@contextmanager
def io_errors(name: object, action: str) -> Iterator[None]:
    """Report a failure of the operating system as a DataError that names the file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DataError(f"cannot {action}: {error.strerror or error}", str(name)) from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingsError(
            f"this needs the '{extra}' extra ({error}); in the streampack checkout run: pip install '.[{extra}]'"
        ) from error
