"""From conversations to ids and loss masks, with each answer behind the very ids of its prompt."""

import os.path
from array import array
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from stream.encoding.chat.renderer import Rendering
from stream.encoding.outcomes import result_of
from stream.errors import BadRecord
from stream.model.records import ID_BYTES, WEIGHTS, Chat, Tokens
from stream.settings import Settings
from stream.tokenizer.control_tokens import ControlTokens
from stream.tokenizer.masks import TokenMasker
from stream.tokenizer.text_ends import with_bos_as_asked
from stream.tokenizer.tokenizer import Tokenizer

# So many of a prompt's last tokens are looked for before each answer.
_CHECKED_TOKENS = 3


class ChatTokenizer:
    """Encodes each text that `render` gives for a conversation whole."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, render: Callable[[Chat], list[Rendering]]) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._render = render
        self.control = ControlTokens(tokenizer)
        self._last_ids = lru_cache(1024)(self._last_ids_of)

    @cached_property
    def _masker(self) -> TokenMasker:
        return TokenMasker(self._tokenizer)

    def sequences(self, chats: list[Chat], holders: list[int]) -> list[list[Tokens] | BadRecord]:
        """Those of each conversation. `holders` are the indices of those whose data spells a special token."""
        results: list[Any] = []
        places: list[int] = []
        renderings: list[Rendering] = []
        for place, chat in enumerate(chats):
            try:
                own = self._render(chat)
            except BadRecord as error:
                results.append(error.with_traceback(None))
                continue
            results.append([])
            places += [place] * len(own)
            renderings += own
        encoded, guarded = self._ids(chats, set(holders), places, renderings)
        pairs = list(zip(renderings, encoded, strict=True))
        masked = [(each.text, each.bounds, ids) for each, ids in pairs if each.bounds and type(ids) is bytes]
        masks = iter(self._masker.masks(masked, parse_special=True) if masked else ())
        for index, (rendering, ids) in enumerate(pairs):
            mask = next(masks) if rendering.bounds and type(ids) is bytes else None
            if type(sequences := results[places[index]]) is BadRecord:
                continue
            try:
                if isinstance(ids, BadRecord) or isinstance(mask, BadRecord):
                    results[places[index]] = ids if isinstance(ids, BadRecord) else mask
                elif mask is not None and not self._follows_prompts(rendering.prompt_ends, ids, mask):
                    sequences += self._behind_prompts(rendering, guarded.get(index))
                elif (rendering.holes or rendering.weights or rendering.part_weights) and rendering.bounds:
                    sequences.append(self._masked(rendering, len(rendering.text), rendering.bounds, ids))
                else:
                    sequences.append(Tokens(ids, mask))
            except BadRecord as error:
                results[places[index]] = error.with_traceback(None)
        if self._settings.bos:
            return [each if isinstance(each, BadRecord) else list(map(self._opened, each)) for each in results]
        return results

    def _ids(
        self, chats: list[Chat], holders: set[int], places: list[int], renderings: list[Rendering]
    ) -> tuple[list[bytes | BadRecord], dict[int, Rendering]]:
        """The ids of each rendering, and by index the guarded twins of those in which data must not become a token."""
        texts = ["" if place in holders else each.text for place, each in zip(places, renderings, strict=True)]
        encoded = self._tokenizer.encode(texts, parse_special=True)
        if not self._settings.parse_special:
            holders = holders | {places[index] for index in self.control.forged(texts, encoded)}
        indices: dict[int, list[int]] = {}
        for index, place in enumerate(places) if holders else ():
            if place in holders:
                indices.setdefault(place, []).append(index)
        guarded: dict[int, Rendering] = {}
        for place, own in indices.items():
            try:
                twins = self._render(self.control.guarded(chats[place]))
                self.control.require_alike([renderings[index].text for index in own], [each.text for each in twins])
                for index, twin in zip(own, twins, strict=True):
                    guarded[index], encoded[index] = twin, self.control.encode_guarded(twin.text)
            except BadRecord as error:
                encoded[own[0]] = error.with_traceback(None)
        return encoded, guarded

    def _follows_prompts(self, prompt_ends: list[str], ids: bytes, mask: bytes) -> bool:
        """A quick test that no token has taken in both the end of a prompt and the start of its answer."""
        end = 0
        for prompt_end in prompt_ends:
            start, expected = mask.find(1, end), self._last_ids(prompt_end)
            if end < 0 or start < 0 or not (expected and ids.endswith(expected, 0, start * ID_BYTES)):
                return False
            end = mask.find(0, start)
        return True

    def _last_ids_of(self, prompt_end: str) -> bytes:
        """The last few ids of any prompt that ends so, as far as the text before that has no say in them."""
        backwards = [array("i", self._encode(text + prompt_end)).tolist()[::-1] for text in ("a", "1")]
        return array("i", os.path.commonprefix(backwards)[:_CHECKED_TOKENS][::-1]).tobytes()  # noqa: RUF071

    def _behind_prompts(self, rendering: Rendering, guarded: Rendering | None) -> list[Tokens]:
        """The fewest sequences in which each answer follows the ids that its prompt has when encoded alone."""
        encode, spelled = (self.control.encode_guarded, guarded) if guarded else (self._encode, rendering)
        assert rendering.bounds and spelled.bounds
        starts, ends = spelled.bounds[::2], [*spelled.bounds[1:-1:2], len(spelled.text)]
        sizes = [*rendering.bounds[1:-1:2], len(rendering.text)]
        prompts = {number: encode(spelled.text[:start]) for number, start in enumerate(starts)}
        sequences = []
        while prompts:
            last = max(prompts)
            ids = encode(spelled.text[: ends[last]])
            if not ids.startswith(prompts[last]):
                ids = prompts[last] + self._continuation(spelled.text[starts[last] : ends[last]], encode)
            held = [number for number, prompt in prompts.items() if ids.startswith(prompt)]
            bounds = [bound for number in held for bound in rendering.bounds[2 * number : 2 * number + 2]]
            sequences.append(self._masked(rendering, sizes[last], bounds, ids))
            prompts = {number: prompt for number, prompt in prompts.items() if number not in held}
        return sequences[::-1]

    def _continuation(self, text: str, encode: Callable[[str], bytes]) -> bytes:
        """The ids of `text` without the space that some tokenizers put before a text."""
        for lead in ("\n", "0") if self._masker.spell(self._encode("a")) != b"a" else ():
            if (ids := encode(lead + text)).startswith(lead_ids := encode(lead)):
                return ids[len(lead_ids) :]
        return encode(text)

    def _encode(self, text: str) -> bytes:
        return result_of(self._tokenizer.encode([text], parse_special=True)[0])

    def _masked(self, rendering: Rendering, size: int, bounds: list[int], ids: bytes) -> Tokens:
        """`ids` are those of the first `size` characters."""
        holes = [min(edge, size) for edge in rendering.holes or ()]
        text, weights = rendering.text[:size], np.ones(len(ids) // ID_BYTES, WEIGHTS.dtype)
        for weight, edges in rendering.weights:
            within = self._masker.mask(text, [min(edge, size) for edge in edges], ids, True)
            weights[np.frombuffer(within, bool)] = weight
        for weight, edges in rendering.part_weights:  # A space at a part's end does not make the next word its own.
            own = [min(edge, size) for edge in edges]
            weights[np.frombuffer(self._masker.mask(text, own, ids, True, [0, *own, size]), bool)] = weight
        mask = self._masker.mask(text, bounds, ids, True, holes)
        return Tokens(ids, mask, weights=weights.tobytes() if rendering.weights or rendering.part_weights else None)

    def _opened(self, tokens: Tokens) -> Tokens:
        """Only `bos` calls for this. Under `no_bos`, a BOS that the template spells out is a role marker, and stays."""
        opened = with_bos_as_asked(tokens.ids, self._tokenizer, self._settings)
        added = (len(opened) - len(tokens.ids)) // ID_BYTES
        weights = tokens.weights and WEIGHTS.usual * added + tokens.weights
        return Tokens(opened, tokens.mask and bytes(added) + tokens.mask, weights=weights)
