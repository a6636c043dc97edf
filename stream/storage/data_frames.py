"""Python's tables as records: a DataFrame, a `Dataset`, and a list of those.

Arrow gives each object within a cell every key that any row has. A chat template would print those nulls, so they go.
"""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

_SLICE_ROWS = 1024


class BareRow(dict[str, Any]):
    """A row of a `Dataset` without Arrow's nulls. Checkpoints hold checksums of `stored`, which has them."""

    def __init__(self, stored: Mapping[str, Any], features: Mapping[str, Any]) -> None:
        super().__init__({key: _bare_structs(cell, features.get(key)) for key, cell in stored.items()})
        self.stored = stored


class Rows:
    """The records of several collections in turn."""

    def __init__(self, collections: Iterable[Any]) -> None:
        self._collections = collections

    @property
    def count(self) -> int | None:
        return sum(map(len, self._collections)) if all(isinstance(each, Sized) for each in self._collections) else None

    def __iter__(self) -> Iterator[Any]:
        for each in self._collections:
            yield from next((rows_of(each) for is_kind, rows_of in _KINDS if is_kind(each)), each)


def as_records(source: Any) -> Any:
    if any(is_kind(source) for is_kind, _ in _KINDS):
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


def _is_dataset(source: Any) -> bool:
    return hasattr(type(source), "with_format") and isinstance(getattr(source, "features", None), Mapping)


def _pandas_rows(frame: Any) -> Iterator[Any]:
    """Arrow hands pandas its lists as arrays. One of Python's own never passed through it, so its nulls are meant."""
    for start in range(0, len(frame), _SLICE_ROWS):
        rows = frame.iloc[start : start + _SLICE_ROWS]
        for row in rows.astype(object).where(rows.notna(), None).to_dict("records"):
            yield {key: cell if isinstance(cell, list) else _bare(cell) for key, cell in row.items()}


def _polars_rows(frame: Any) -> Iterator[Any]:
    return ({key: _bare(cell) for key, cell in row.items()} for row in frame.iter_rows(named=True))


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    features = dataset.features
    has_structs = any(map(_holds_structs, features.values()))
    return (BareRow(row, features) if has_structs and isinstance(row, Mapping) else row for row in dataset)


_KINDS = ((_is_pandas, _pandas_rows), (_is_polars, _polars_rows), (_is_dataset, _dataset_rows))


def _bare(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _bare(each) for key, each in value.items() if each is not None}
    return list(map(_bare, value)) if _is_list(value) and not (len(value) and isinstance(value[0], int)) else value


def _bare_structs(value: Any, feature: Any) -> Any:
    """A struct is a dict among the features. Objects of another feature, such as `Json`, are as they were given."""
    if isinstance(feature, dict) and isinstance(value, dict):
        return {key: _bare_structs(each, feature.get(key)) for key, each in value.items() if each is not None}
    if _is_list(value) and _holds_structs(element := _element_of(feature)):
        return [_bare_structs(each, element) for each in value]
    return value


def _holds_structs(feature: Any) -> bool:
    return feature is not None and (isinstance(feature, dict) or _holds_structs(_element_of(feature)))


def _element_of(feature: Any) -> Any:
    """Before version 4, `datasets` wrote the feature of a list as a list."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or getattr(getattr(value, "dtype", None), "kind", "") == "O"
