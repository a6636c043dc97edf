"""What a user must be told about records that were packed all the same, and what to do about each thing."""

from typing import Literal, NamedTuple

NoticeKind = Literal[
    "not-as-chat",
    "field-unused",
    "weight-not-applied",
    "switch-not-applied",
    "rating-not-applied",
    "arguments-not-json",
    "answers-in-a-row",
    "prompt-repeated",
    "last-reasoning-lost",
    "earlier-reasoning-lost",
    "empty-reasoning-trained",
    "context-reasoning-lost",
    "text-lost",
    "tools-lost",
    "variable-unread",
    "markers-not-tokens",
    "eos-is-chat-terminator",
    "config-disagrees",
    "cut-for-megatron",
    "not-kept",
    "late-mask",
]

# Each follows a count of records, as in "3 records: ...".
ADVICE: dict[NoticeKind, str] = {
    "not-as-chat": "packed as plain text, though the model has a chat template; --as-chat applies it",
    "field-unused": "a field is left out; name it in --ignore-fields if that is meant",
    "weight-not-applied": (
        "a mask cannot hold a weight other than 0 or 1, so a positive one counts as 1; "
        "round the weights, or name the field in --ignore-fields"
    ),
    "switch-not-applied": "a switch is not obeyed; name it in --ignore-fields if that is meant",
    "rating-not-applied": (
        "a rating is neither true nor false, so the answer is trained; "
        "make it one of the two, or name the field in --ignore-fields"
    ),
    "arguments-not-json": "the arguments of a call are no JSON object, and are trained as they are; check the data",
    "answers-in-a-row": "two of the assistant's turns in a row are trained as two answers; join them if they are one",
    "prompt-repeated": (
        "both answers begin with the prompt, which is not trained as part of the chosen one; "
        "if it belongs there, name that answer with --completion-field"
    ),
    "last-reasoning-lost": (
        "the template leaves out the last answer's reasoning; "
        "pass a --chat-template that prints it, or write it into the content without markers"
    ),
    "earlier-reasoning-lost": (
        "the template leaves out the reasoning of an earlier answer, which is trained without it; "
        "use --train-on last, with one record for each answer"
    ),
    "empty-reasoning-trained": (
        "an empty think block is trained where the data has reasoning; "
        "use --train-on last, with one record for each answer"
    ),
    "context-reasoning-lost": (
        "the template leaves out the reasoning of an untrained turn, as it does at inference; no change is needed"
    ),
    "text-lost": "the template leaves out some text; give it a turn of its own, or pass another --chat-template",
    "tools-lost": (
        "the template leaves out the list of tools; "
        "pass a --chat-template that prints it, or describe the tools in the system turn"
    ),
    "variable-unread": "the template never reads a variable that the record sets; check the name and the template",
    "markers-not-tokens": (
        "the template's markers are not tokens of the vocabulary; "
        "use the tokenizer that belongs to the template, or add the markers to this one"
    ),
    "eos-is-chat-terminator": "plain text ends in the token that ends a chat turn; choose the token with --eos",
    "config-disagrees": "not encoded as tokenizer_config.json asks, since tokenizer.json and the template decide",
    "cut-for-megatron": (
        "cut, and Megatron shuffles and splits the pieces as unrelated texts; "
        "leave out --pack-size to keep each record whole"
    ),
    "not-kept": "a field of --keep is missing, null or no JSON value, and is kept as null; check its name",
    "late-mask": (
        "masked, though the first record was not, so only some rows have labels, which trainers cannot load; "
        "begin with an input that has masks"
    ),
}

# The same for records that were dropped because of what a field was taken to mean.
DROP_ADVICE = {
    "rated-false": "left out for an answer rated as bad; if the field means something else, use --ignore-fields",
    "switched-off": "left out by a switch or a weight of 0; if the field means something else, use --ignore-fields",
}


class Notice(NamedTuple):
    """One thing to tell, and the lines of a batch to which it applies."""

    kind: NoticeKind
    detail: str
    lines: list[int]


# A notice about the record in hand, before its line is known.
Remark = tuple[NoticeKind, str]
