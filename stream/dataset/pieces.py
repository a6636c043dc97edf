"""A packed sequence may be only a piece of its record, and nothing ties the pieces together again."""

from collections.abc import Iterable

from stream.errors import SettingsError
from stream.formats import FORMATS
from stream.settings import Settings
from stream.stored.manifest import Manifest


def has_pieces(manifests: Iterable[Manifest]) -> bool | None:
    """None for a folder that was made of ids, which may have been pieces already."""
    stats = [each.stats for each in manifests]
    if any(each.records_split or each.records_split_by_turns for each in stats):
        return True
    shapes = {one.shape for each in stats for one in each.by_source.values()} | {each.shape for each in stats}
    return None if "input_ids" in shapes else False


def refuse_parting(name: str, pieces: bool | None, settings: Settings) -> None:
    """Refuse a new validation split that may hold out one piece and train on another. Kept fields are alike in all."""
    if (
        not settings.validation
        or settings.validation_field
        or pieces is False
        or (settings.validation_by and not pieces)
    ):
        return
    choices = "hold records out when you first pack them, or name a field that was kept with --validation-by"
    choices += "; if each sequence is a whole record, pass --validation-by record" * (not pieces)
    raise SettingsError(f"{_having(name, pieces)}, and --validation could hold out one and train on another; {choices}")


def refuse_scattering(name: str, pieces: bool | None, settings: Settings) -> None:
    """Refuse to make documents of pieces, unless the user has said what becomes of long records."""
    is_meant = settings.overlong or settings.shape == "input_ids"
    if FORMATS[settings.format or "jsonl"].has_documents and pieces is not False and not is_meant:
        choices = "pack the records themselves, or pass --shape input_ids to take each sequence as it is"
        raise SettingsError(f"{_having(name, pieces)}, which Megatron would take for unrelated documents; {choices}")


def _having(name: str, pieces: bool | None) -> str:
    return f"{name} {'has' if pieces else 'may have'} records in several sequences"
