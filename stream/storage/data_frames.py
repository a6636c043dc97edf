"""Python's collections of records that are not iterables of dicts: a DataFrame, and a list of datasets."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_SLICE_ROWS = 1024


class Rows:
    """The records of several collections in turn."""

    def __init__(self, collections: Iterable[Any]) -> None:
        self._collections = collections

    def __iter__(self) -> Iterator[Any]:
        for each in self._collections:
            yield from _pandas_rows(each) if _is_pandas(each) else _polars_rows(each) if _is_polars(each) else each


def as_records(source: Any) -> Any:
    if _is_pandas(source) or _is_polars(source):
        return Rows([source])
    is_nested = isinstance(source, list | tuple) and source and all(map(_is_collection, source))
    if is_nested and any(isinstance(each, Iterator) for each in source):
        return iter(Rows(source))  # It can be read only once.
    return Rows(source) if is_nested else source


def _is_collection(item: Any) -> bool:
    """A list or an array in a list is a record of the wrong type."""
    return isinstance(item, Iterable) and not (
        isinstance(item, Mapping | str | bytes | list | tuple) or hasattr(item, "tolist")
    )


def _is_pandas(source: Any) -> bool:
    return hasattr(type(source), "itertuples")


def _is_polars(source: Any) -> bool:
    return hasattr(type(source), "iter_rows")


def _pandas_rows(frame: Any) -> Iterator[Any]:
    for start in range(0, len(frame), _SLICE_ROWS):
        rows = frame.iloc[start : start + _SLICE_ROWS]
        yield from map(_without_nulls, rows.astype(object).where(rows.notna(), None).to_dict("records"))


def _polars_rows(frame: Any) -> Iterator[Any]:
    return map(_without_nulls, frame.iter_rows(named=True))


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object within a cell every key that any row has, and a chat template would print those."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(each) for key, each in value.items() if each is not None}
        is_list = isinstance(value, list) or getattr(getattr(value, "dtype", None), "kind", "") == "O"
        return list(map(bare, value)) if is_list and not (len(value) and isinstance(value[0], int)) else value

    return {key: bare(cell) for key, cell in row.items()}
