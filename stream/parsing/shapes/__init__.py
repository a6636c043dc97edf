"""The shapes of record, and how each is recognised.

A new shape is a row of `SHAPES`, a module with its `ShapeReader`, and its name in `settings.Shape`. Another name for a
field of a known shape is an entry in `spellings`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from stream.errors import BadRecord
from stream.parsing import spellings
from stream.parsing.chat.turn_reader import OF_THE_ANSWER, pair_keys
from stream.parsing.fields import Record, first_key, keys_found
from stream.parsing.shapes.conversation import ConversationReader
from stream.parsing.shapes.fine_tuning import FineTuningReader
from stream.parsing.shapes.input_ids import MASK_KEYS, IdsReader
from stream.parsing.shapes.loose_names import has_segments, may_name_reasoning, side_keys, turns_key
from stream.parsing.shapes.pair import AlpacaReader, CompletionReader
from stream.parsing.shapes.reader import ShapeReader
from stream.parsing.shapes.suggestions import suggestion_for
from stream.parsing.shapes.text import TextReader
from stream.reading.formats.json_lists import ItemKind
from stream.reading.packed import BOUNDARY_KEYS
from stream.settings import Settings, Shape


class ShapeRow(NamedTuple):
    """A record that has all of the `keys` is of this shape."""

    keys: tuple[str, ...]
    reader: type[ShapeReader]


# The more specific comes first, since such sets often carry a `text` as well.
SHAPES: dict[Shape, ShapeRow] = {
    "input_ids": ShapeRow(("input_ids",), IdsReader),
    "messages": ShapeRow(("messages",), ConversationReader),
    "sharegpt": ShapeRow(("conversations",), ConversationReader),
    "completion": ShapeRow(("prompt", "completion"), CompletionReader),
    "alpaca": ShapeRow(("instruction", "output"), AlpacaReader),
    "text": ShapeRow(("text",), TextReader),
}
# These may be mixed in one run.
FINE_TUNING = tuple(shape for shape, row in SHAPES.items() if issubclass(row.reader, FineTuningReader))

_OWN_KEYS = tuple(key for row in SHAPES.values() for key in row.keys)
_LOOSE_KEYS = {
    *(*spellings.TURNS_KEYS, *spellings.QUESTION_KEYS, *spellings.ANSWER_KEYS, spellings.SEGMENTS_KEY),
    *(*spellings.PASSAGE_KEYS, *spellings.UNPLACED_KEYS),
}


def has_shape(record: Record, shape: Shape) -> bool:
    return all(record.get(key) is not None for key in SHAPES[shape].keys)


def shape_of(record: Record, among: tuple[Shape, ...] = tuple(SHAPES)) -> Shape | None:
    """The looser names count only where a record has none of the shapes' own, so one with a `text` stays a text."""
    if shape := _shape_by_own_keys(record, among):
        return None if shape == "text" and _is_one_turn(record) else shape
    if record.get("text") is not None or record.get("input_ids") is not None:
        return None
    if turns_key(record):
        return "messages"
    if has_segments(record):
        return "completion"
    if (questions := side_keys(record, spellings.QUESTION_KEYS)) and side_keys(record, spellings.ANSWER_KEYS):
        return "alpaca" if questions[0] == "instruction" else "completion"
    return None


def unknown_shape(record: Record) -> BadRecord:
    """It depends on the record alone, and so not on whether the run's shape is known yet."""
    if record.get("text") is not None and _is_one_turn(record):
        advice = "gather the turns into a list for each conversation, or pass --shape text to pack each as a text"
        return BadRecord("ambiguous-fields", f"it has a 'role', so it is one turn of a conversation; {advice}")
    for first, *others in (row.keys for row in SHAPES.values()):
        if record.get(first) is not None and (absent := [key for key in others if key not in record]):
            return BadRecord("missing-field", f"no field {absent[0]!r}; {keys_found(record)}; {suggestion_for(record)}")
    known = _OWN_KEYS + (spellings.ANSWER_KEYS if first_key(record, spellings.QUESTION_KEYS) else ())
    if null := [key for key in known if record.get(key, "") is None]:
        return BadRecord("null-field", f"field {null[0]!r} is null; {keys_found(record)}")
    cause = f"no known field such as 'text' or 'messages'; {keys_found(record)}"
    return BadRecord("missing-field", f"{cause}; {suggestion_for(record)}")


def kind_of_item(settings: Settings, item: object) -> ItemKind:
    """What an item of a file's outermost list is. Flags that speak of a record's fields make each a record."""
    is_told = settings.given_shape in ("messages", "sharegpt")
    if not isinstance(item, dict) or settings.field_paths or settings.prepare or (settings.shape and not is_told):
        return "record"
    if turns_key(item) or (not is_told and _shape_by_own_keys(item, ("input_ids", "text"))):
        return "record"
    if first_key(item, spellings.ROLE_KEYS) and not shape_of(item, FINE_TUNING):
        return "turn" if first_key(item, spellings.CONTENT_KEYS + spellings.SPARE_CONTENT_KEYS) else "record"
    if is_told and pair_keys(item):
        return "turn"
    # An instruction is a task of its own. Only keys count, so that one faulty pair does not decide for the file.
    sides = item.keys() - {*spellings.SYSTEM_KEYS, *OF_THE_ANSWER}
    is_bare = 0 < len(sides) <= 2 and sides <= {*spellings.QUESTION_KEYS, *spellings.ANSWER_KEYS} - {"instruction"}
    return "pair" if is_bare else "pair with more" if pair_keys(item) and "instruction" not in item else "record"


def keys_to_read(settings: Settings, keys: list[str]) -> tuple[set[str], set[str]]:
    """For records that have `keys`: those that may hold the text or tokens, and the others that parsing may look at."""
    if settings.prepare is not None:
        return set(keys), set()
    main = {*_OWN_KEYS, "labels", *MASK_KEYS, "tools", "system", "input", "history", *_roots(settings.field_paths)}
    carried = [*filter(None, [*(settings.keep or ()), settings.validation_field])]
    carried += spellings.WEIGHT_KEYS * (settings.loss_weights == "data")
    carried += ["loss_weights", "position_ids"] * ("input_ids" in keys)
    carried += [spellings.MARGIN_KEY] * (settings.train_on == "pairs")
    return main | _loose_main_keys(settings, keys), _other_keys(settings, keys) | _roots(carried)


def _loose_main_keys(settings: Settings, keys: list[str]) -> set[str]:
    """Stored checksums depend on the main keys, so a table that can be read without the looser names gets none."""
    has_own_keys = _shape_by_own_keys(dict.fromkeys(keys, True))
    if has_own_keys or settings.field_paths or settings.shape not in (None, *FINE_TUNING):
        return set()
    questions, answers = (set(keys).intersection(each) for each in (spellings.QUESTION_KEYS, spellings.ANSWER_KEYS))
    lists = set(keys).intersection((*spellings.TURNS_KEYS, spellings.SEGMENTS_KEY))
    return lists | (questions | answers if questions and answers else set())


def _other_keys(settings: Settings, keys: list[str]) -> set[str]:
    if "input_ids" in keys and not set(keys).isdisjoint(BOUNDARY_KEYS):
        return {*BOUNDARY_KEYS, "real_lengths", "sources", "margins"}
    shape = settings.given_shape or _shape_by_own_keys(dict.fromkeys(keys, True), FINE_TUNING)
    if shape not in FINE_TUNING and not _loose_main_keys(settings, keys):
        return set()
    reasoning = {*filter(may_name_reasoning, keys), *_roots(filter(None, [settings.reasoning_field]))}
    return _LOOSE_KEYS.union(spellings.RECORD_KEYS, reasoning) - set(settings.ignore_fields or ())


def _roots(paths: Iterable[str]) -> set[str]:
    return {key for path in paths for key in (path, path.partition(".")[0])}


def _shape_by_own_keys(record: Record, among: tuple[Shape, ...] = tuple(SHAPES)) -> Shape | None:
    if shape := next((shape for shape in among if has_shape(record, shape)), None):
        return shape
    if first_key(record, spellings.CHOSEN_KEYS):  # A preference record has its answer there.
        return "completion" if record.get("instruction") is None else "alpaca"
    return None


def _is_one_turn(record: Record) -> bool:
    """As in a table of the messages of many conversations. Its text means little without those before it."""
    return isinstance(role := record.get("role"), str) and role.lower() in spellings.ROLES
