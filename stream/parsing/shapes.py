"""The shapes of record, and how each is recognised."""

from collections.abc import Iterable

from stream.errors import BadRecord
from stream.parsing import spellings
from stream.parsing.fields import Record, keys_found
from stream.parsing.input_ids import MASK_KEYS
from stream.parsing.suggestions import suggestion_for
from stream.parsing.values import first_key
from stream.reading.packed import BOUNDARY_KEYS
from stream.settings import Settings, Shape

# The keys that give a shape away. The more specific comes first, since such sets often carry a `text` as well.
_SIGNS: dict[Shape, tuple[str, ...]] = {
    "input_ids": ("input_ids",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "completion": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "text": ("text",),
}
# These may be mixed in one run.
FINE_TUNING: tuple[Shape, ...] = ("messages", "sharegpt", "completion", "alpaca")


def keys_to_read(settings: Settings, keys: list[str]) -> tuple[set[str], set[str]]:
    """For records that have `keys`: those that may hold the text or tokens, and the others that parsing may look at."""
    if settings.prepare is not None:
        return set(keys), set()
    return _main_keys(settings), _side_keys(settings, keys) | _roots(settings.keep or ())


def _main_keys(settings: Settings) -> set[str]:
    signs = {key for keys in _SIGNS.values() for key in keys}
    return _roots(settings.field_paths) | signs | {"labels", *MASK_KEYS, "tools", "system", "input", "history"}


def _roots(paths: Iterable[str]) -> set[str]:
    return {key for path in paths for key in (path, path.partition(".")[0])}


def _side_keys(settings: Settings, keys: list[str]) -> set[str]:
    if "input_ids" in keys and not set(keys).isdisjoint(BOUNDARY_KEYS):
        return {*BOUNDARY_KEYS, "real_lengths", "sources"}
    shape = settings.given_shape or shape_of(dict.fromkeys(keys, True), FINE_TUNING)
    return set(spellings.RECORD_KEYS) - set(settings.ignore_fields or ()) if shape in FINE_TUNING else set()


def has_shape(record: Record, shape: Shape) -> bool:
    return all(record.get(key) is not None for key in _SIGNS[shape])


def shape_of(record: Record, among: tuple[Shape, ...] = tuple(_SIGNS)) -> Shape | None:
    if shape := next((shape for shape in among if has_shape(record, shape)), None):
        return shape
    if first_key(record, spellings.CHOSEN_KEYS):  # A preference record has its answer there.
        return "completion" if record.get("instruction") is None else "alpaca"
    return None


def unknown_shape(record: Record) -> BadRecord:
    """It depends on the record alone, and so not on whether the run's shape is known yet."""
    for first, *others in _SIGNS.values():
        if record.get(first) is not None and (absent := [key for key in others if key not in record]):
            return BadRecord("missing-field", f"no field {absent[0]!r}; {keys_found(record)}; {suggestion_for(record)}")
    if null := [key for keys in _SIGNS.values() for key in keys if record.get(key, "") is None]:
        return BadRecord("null-field", f"field {null[0]!r} is null; {keys_found(record)}")
    cause = f"no known field such as 'text' or 'messages'; {keys_found(record)}"
    return BadRecord("missing-field", f"{cause}; {suggestion_for(record)}")
