"""The tokens that a model's other files declare and its tokenizer.json lacks. transformers adds them on loading."""

from typing import Any

import msgspec

from stream.tokenizer.definition import AddedToken, Definition
from stream.tokenizer.model_files import ModelFiles

# In the order in which transformers gives them ids.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")


def numbered_tokens(files: ModelFiles) -> list[AddedToken]:
    """Those to which tokenizer_config.json gives an id."""
    declared = files.config.get("added_tokens_decoder") or {}
    tokens = [msgspec.convert(token | {"id": int(id)}, AddedToken) for id, token in declared.items()]
    return sorted(tokens, key=lambda token: token.id)


def named_tokens(files: ModelFiles, definition: Definition) -> list[AddedToken]:
    """Those of added_tokens.json, and the special ones that only a role or a list names, which `definition` lacks."""
    config = files.special_tokens_config()
    roles = [*_ROLES, *(role for role in config if role.endswith("_token") and role not in _ROLES)]
    listed = [each for key in _LISTS if isinstance(config.get(key), list) for each in config[key]]
    special = [token for each in (*map(config.get, roles), *listed) if (token := _special(each))]
    names = {token.content for token in special}
    numbered = {} if "added_tokens_decoder" in files.config else files.read_json("added_tokens.json")
    plain = [AddedToken(name, special=name in names, normalized=name not in names) for name in numbered]
    known = {token.content: token.id for token in definition.added_tokens()}
    wanted = [*sorted(plain, key=lambda token: numbered[token.content]), *special]
    if all(token.content in known for token in wanted):  # As is usual, and then the vocabulary need not be read.
        return []
    vocabulary, added = definition.model_ids(), []
    for token in (token for token in wanted if token.content not in known):
        new_id = max(len(vocabulary), max(known.values(), default=-1) + 1)
        known[token.content] = vocabulary.get(token.content, new_id)
        added.append(msgspec.structs.replace(token, id=known[token.content]))
    return added


def _special(stored: Any) -> AddedToken | None:
    fields = {"content": stored} if isinstance(stored, str) else stored
    if not isinstance(fields, dict) or not fields.get("content"):
        return None
    return msgspec.convert(fields | {"special": True}, AddedToken)
