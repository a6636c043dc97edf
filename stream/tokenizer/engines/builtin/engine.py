"""Makes the tables of a definition or takes them from the cache, and encodes with them."""

import importlib.util
from array import array
from functools import cached_property, partial
from typing import Any

from stream.parsing.token_finder import TokenFinder
from stream.threads import allowed_cores
from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.builtin.forms import Cut, Form, form_of, has_nfc
from stream.tokenizer.engines.builtin.tables import Model, model_of, trie_of, whole_texts
from stream.tokenizer.engines.characters import character_kinds, combining_order, nfc
from stream.tokenizer.engines.interface import NO_ENDS, Ends, FlatIds, installed_version, thread_limit
from stream.tokenizer.engines.kept import Kept

_NATIVE = "stream.tokenizer.engines.builtin.native"
# Tables and verdicts are kept under it. Raise it when the engine makes, accepts or encodes anything otherwise.
REVISION = 2
# With more than these, the other stages are the slower ones.
_MOST_THREADS = 8
# With the tokens that merges do not make.
_Made = tuple[Model, dict[str, int]]


def suits_builtin(definition: Definition) -> bool:
    """As far as can be seen without reading the vocabulary."""
    try:
        form_of(definition)
    except ValueError:
        return False
    return importlib.util.find_spec(_NATIVE) is not None


class BuiltinEngine:
    """Raises ValueError for a definition that it cannot run. It keeps no threads, so a fork does it no harm."""

    name = "builtin"

    def __init__(self, definition: Definition) -> None:
        form = form_of(definition)
        self._native: Any = importlib.import_module(_NATIVE)
        self._definition = definition
        self._threads = min(thread_limit() or _MOST_THREADS, allowed_cores(), _MOST_THREADS)
        self._added_ids = {token.content: token.id for token in definition.added_tokens()}
        self._added_names = {token_id: name for name, token_id in self._added_ids.items()}
        self._normalize = nfc if has_nfc(definition) else None
        kept = Kept[_Made]("tables", (REVISION, definition.digest), _Made)
        model, unmerged = kept.read_or_make(partial(self._model, form))
        order = combining_order() if self._normalize else b""
        trie, unmatched = trie_of(definition, form, unmerged, order)
        has_regex, are_digits_apart = form.cut > Cut.NOWHERE, form.cut == Cut.GPT2 and form.most_digits == 1
        kinds = character_kinds(are_digits_apart=are_digits_apart) if has_regex else b""
        self._tables = self._native.tables(form, model, trie, kinds, order)
        self._has_characters = bool(kinds or order)
        self._unmatched = TokenFinder(unmatched) if unmatched else None

    def _model(self, form: Form) -> _Made:
        ids = self._definition.model_ids()
        model = model_of(self._definition, ids, form)
        if not self._definition.model_option("ignore_merges"):
            return model, {}
        texts, tables = whole_texts(ids), self._native.tables(Form(Cut.NOWHERE), model, b"", b"", b"")
        found, bounds = self._native.encode(tables, tuple(texts), False, *NO_ENDS, None, 1)
        pairs = zip(texts.items(), FlatIds(found, memoryview(bounds).cast("q")).each(), strict=True)
        return model, {text: own for (text, own), merged in pairs if text and merged != array("i", [own]).tobytes()}

    # Most runs ask only about added tokens, and never read the vocabulary.

    def token_id(self, token: str) -> int | None:
        return self._added_ids[token] if token in self._added_ids else self._ids.get(token)

    def token_name(self, token_id: int) -> str:
        return self._added_names.get(token_id) or self._names.get(token_id, "")

    def token_ids(self) -> dict[str, int]:
        return self._definition.model_ids() | self._added_ids

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self._definition.model_ids()

    @cached_property
    def _names(self) -> dict[int, str]:
        return {token_id: name for name, token_id in self._definition.model_ids().items()}

    def doubts(self, texts: list[str], parse_special: bool) -> list[int]:
        return self._unmatched.holders(texts) if self._unmatched else []

    def encode(self, texts: list[str], parse_special: bool, ends: Ends = NO_ENDS) -> FlatIds:
        given = self._tables, tuple(texts), parse_special, *ends, self._normalize, self._threads
        ids, bounds = self._native.encode(*given)
        return FlatIds(ids, memoryview(bounds).cast("q"))

    def version(self) -> str:
        """The ids of rare characters are those of the `tokenizers` from which it has learned them."""
        return f"1 beside tokenizers {installed_version('tokenizers')}" if self._has_characters else "1"
