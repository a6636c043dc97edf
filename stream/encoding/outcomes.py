"""A BadRecord as a value, so that it can stand in a list of results or in a cache."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import ParamSpec, TypeVar

from stream.errors import BadRecord

Given = ParamSpec("Given")
Result = TypeVar("Result")


def outcome_of(work: Callable[Given, Result], *arguments: Given.args, **keywords: Given.kwargs) -> Result | BadRecord:
    try:
        return work(*arguments, **keywords)
    except BadRecord as error:
        return _copy(error)


def result_of(outcome: Result | BadRecord) -> Result:
    if isinstance(outcome, BadRecord):
        raise _copy(outcome)
    return outcome


def cached(work: Callable[..., Result], size: int) -> Callable[..., Result]:
    """Like `lru_cache`, but a BadRecord is remembered too, and raised again."""
    outcomes = lru_cache(size)(partial(outcome_of, work))
    return lambda *arguments: result_of(outcomes(*arguments))


def _copy(error: BadRecord) -> BadRecord:
    """One that is kept has never been raised, so it has no traceback whose frames it would keep alive."""
    return BadRecord(error.reason, error.detail, fault=error.fault, tokens=error.tokens)
