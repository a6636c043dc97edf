"""Makes one reply of the assistant's turns that follow each other, less what the user leaves out of it."""

from stream.parsing.chat.turn import INLINE_REASONING, Piece, Turn

_BLANK_LINE = "\n\n"


def joined(turns: list[Turn]) -> list[Turn]:
    replies: list[Turn] = []
    for turn in turns:
        last = replies[-1] if replies else None
        if last and last.role == "assistant" and (turn.role == "call" or _goes_on(last, turn)):
            pieces = _end_to_end(last.pieces, turn.pieces)
            switches = last.switches + turn.switches
            replies[-1] = Turn("assistant", pieces, turn.extras | last.extras, switches, turn.weight or last.weight)
        else:
            turn.role = "assistant" if turn.role == "call" else turn.role
            replies.append(turn)
    return replies


def drop_inline_reasoning(turn: Turn) -> None:
    _cut_text(turn, _inline_length(turn), None)


def drop_call_text(turn: Turn) -> None:
    if turn.has("call"):
        _cut_text(turn, 0, _inline_length(turn))


def _goes_on(first: Turn, second: Turn) -> bool:
    """A reply has its reasoning, then its text, then its calls. Turns that would have to be reordered stay two."""
    if second.role != "assistant" or first.has("result") or first.extras.get("name") != second.extras.get("name"):
        return False
    has_text = bool(first.text_of("text").strip())
    if not (has_text or first.has("call")):  # In OpenAI's Responses format, reasoning is an item of its own.
        return True
    if _heaviest(first) != _heaviest(second) or second.text_of("reasoning").strip() or _inline_length(second):
        return False
    return not (first.has("call") and second.text_of("text").strip())


def _heaviest(turn: Turn) -> float:
    return max((piece.weight for piece in turn.pieces), default=0)


def _end_to_end(first: list[Piece], second: list[Piece]) -> list[Piece]:
    first, second = ([piece for piece in pieces if piece.value] for pieces in (first, second))
    for kind in ("reasoning", "text"):
        ends, starts = ([at for at, piece in enumerate(pieces) if piece.kind == kind] for pieces in (first, second))
        if ends and starts:
            end = first[ends[-1]]
            # One piece where that can be, since templates differ in what they print between the parts of a content.
            more = second.pop(starts[0]).value if second[starts[0]].weight == end.weight else ""
            first[ends[-1]] = end._replace(value=end.value + _BLANK_LINE + more)
    return first + second or [Piece("text", "")]


def _inline_length(turn: Turn) -> int:
    match = INLINE_REASONING.match(turn.text_of("text"))
    return match.end() if match else 0


def _cut_text(turn: Turn, start: int, end: int | None) -> None:
    """Keep only these characters of the turn's text."""
    pieces, offset = [], 0
    for piece in turn.pieces:
        if piece.kind != "text":
            pieces.append(piece)
            continue
        kept = piece.value[max(start - offset, 0) : None if end is None else max(end - offset, 0)]
        pieces += [piece._replace(value=kept)] if kept or not piece.value else []
        offset += len(piece.value)
    turn.pieces = pieces
