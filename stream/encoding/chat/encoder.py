"""Conversations to sequences that fit a bin. Each result depends on its own record and the settings alone."""

from typing import Any

from stream.encoding.chat.chat_tokenizer import ChatTokenizer
from stream.encoding.chat.long_chats import LongChat, longest_of
from stream.encoding.chat.model_templates import ModelTemplates, training_last
from stream.encoding.outcomes import outcome_of, result_of
from stream.errors import BadRecord, too_long
from stream.model.encoded import Encoded, Room
from stream.model.records import ID_BYTES, Chat, Tokens, content_text
from stream.settings import Settings
from stream.tokenizer.tokenizer import Tokenizer

# A conversation of more turns is measured before all its sequences are made, if its text suggests that it is too long.
_FEW_TURNS = 16
_CHARACTERS_A_TOKEN = 4
_TOKENS_A_TURN = 4

# What happened to a record, as amounts to add to counters.
Counts = dict[str, int]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, settings: Settings, room: Room) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._room = room
        self._templates = ModelTemplates(tokenizer, settings)
        self._chat_tokenizer = ChatTokenizer(tokenizer, settings, self._templates.render)

    def encode(self, given: list[Chat]) -> Encoded:
        results: list[Any] = [outcome_of(self._templates.adapted, chat) for chat in given]
        places = [place for place, each in enumerate(results) if type(each) is Chat]
        chats: list[Chat] = [results[place] for place in places]
        holders = self._holders(chats)
        counts = [(places[index], "records_with_special_text", 1) for index in holders]
        firsts = [chat if len(chat.messages) <= _FEW_TURNS else self._first_try(chat) for chat in chats]
        fitting_bytes = min([self._room.longest, *self._room.measured.values()]) * ID_BYTES
        encoded, ends = self._chat_tokenizer.sequences(firsts, holders), None
        for place, chat, first, found in zip(places, chats, firsts, encoded, strict=True):
            if isinstance(found, BadRecord):
                results[place] = found
                continue
            if len(found) == 1 and first is chat and len(found[0].ids) <= fitting_bytes:
                results[place] = found[0]
            else:
                own: Counts = {}
                results[place] = outcome_of(self._fitted, chat, found, own, is_whole=first is chat)
                counts += [(place, counter, amount) for counter, amount in own.items()]
            if ends is None and found:
                ends = self._ends(found[-1].ids)
        return Encoded(results, counts, ends)

    def _holders(self, chats: list[Chat]) -> list[int]:
        return [] if self._settings.parse_special else self._chat_tokenizer.control.holders(chats)

    def _first_try(self, chat: Chat) -> Chat:
        """A conversation that seems too long is tried by its last answer, before each answer gets a sequence."""
        characters = sum(map(len, map(content_text, chat.messages)))
        may_fit = characters // _CHARACTERS_A_TOKEN + _TOKENS_A_TURN * len(chat.messages) <= self._room.longest
        return chat if may_fit or self._templates.needs_one_rendering(chat) else training_last(chat)

    def _sequences(self, chat: Chat) -> list[Tokens]:
        return result_of(self._chat_tokenizer.sequences([chat], self._holders([chat]))[0])

    def _fitted(self, chat: Chat, found: list[Tokens], counts: Counts, *, is_whole: bool) -> list[Tokens]:
        """The sequences to pack, given those `found` for the whole conversation or for its last answer."""
        longest = self._room.longest
        if not is_whole and longest_of(found) <= longest:
            found, is_whole = self._sequences(chat), True
        if not found:
            raise BadRecord("nothing-to-train", "it has no answer to train on", fault=False)
        length = longest_of(found)
        masks, keeps_prompt = found[0].mask is not None, self._settings.train_on != "last"
        long_chat = LongChat(chat, self._sequences, found if is_whole else None, masks=masks, keeps_prompt=keeps_prompt)
        counts |= self._measured(long_chat, length)
        if length > longest and self._settings.overlong == "error":
            return found  # The fit stage stops the run at it.
        if length > longest and self._settings.overlong in ("truncate", "drop"):
            return self._shortened(long_chat, length, counts)
        if length > longest:
            if (pieces := long_chat.split(longest)) is None:
                counts["trained_tokens_lost"] = _trained(long_chat.whole)
                raise too_long("one of its exchanges", long_chat.longest_exchange, longest, _tokens(long_chat.whole))
            found, counts["records_split"] = pieces, 1
            # Untrained exchanges are lost if no piece has room for them.
            counts["tokens_dropped"] = max(length - _tokens(found), 0)
        elif len(found) > 1:
            counts["records_split_by_turns"] = 1
        counts["tokens_added"] = max(_tokens(found) - length, 0)
        return found

    def _shortened(self, long_chat: LongChat, length: int, counts: Counts) -> list[Tokens]:
        policy, longest, whole = self._settings.overlong, self._room.longest, long_chat.whole
        kept = long_chat.truncated(longest) if policy == "truncate" else []
        counts["trained_tokens_lost"] = lost = _trained(whole) - _trained(kept)
        if not kept and policy == "truncate":
            detail = f"its first answer ends past the {longest} tokens of a bin"
            raise BadRecord("truncated-to-nothing", detail, fault=False, tokens=_tokens(whole))
        if not kept:
            raise too_long("it", length, longest, _tokens(whole), fault=False)
        counts |= {"records_truncated": 1, "tokens_dropped": max(_tokens(whole) - _tokens(kept), lost)}
        return kept

    def _measured(self, long_chat: LongChat, length: int) -> Counts:
        counts = {}
        for size, longest in self._room.measured.items():
            if length > longest:
                trained = _trained(long_chat.whole)
                counts[Room.counter(size, "split")] = trained * (long_chat.longest_exchange > longest)
                counts[Room.counter(size, "truncate")] = trained - _trained(long_chat.truncated(longest))
        return counts

    def _ends(self, ids: bytes) -> tuple[str, str]:
        """The BOS that a sequence begins with, and the last token of it that is no whitespace, if that is a marker."""
        tokenizer = self._tokenizer
        has_bos = memoryview(ids[:ID_BYTES]).cast("i")[0] == tokenizer.bos_id
        names = [tokenizer.token_name(token) for token in memoryview(ids[-3 * ID_BYTES :]).cast("i")]
        eos = next((name for name in reversed(names) if self._templates.added.removed_from(name) == " " != name), "")
        return tokenizer.spell(ids[:ID_BYTES]) if has_bos else "", eos


def _tokens(sequences: list[Tokens]) -> int:
    return sum(map(len, sequences))


def _trained(sequences: list[Tokens]) -> int:
    return sum(each.trained for each in sequences)
