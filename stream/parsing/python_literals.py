"""Lists and objects as Python and NumPy print them, which is how pandas writes them into a CSV."""

import ast
import json
import re

_TOKEN = re.compile(
    r"""[\s,]*+(?:(?P<text>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")"""
    r"|(?P<number>-?\d++(?:\.\d*+)?(?:e[-+]?\d++)?)"
    r"|(?P<sign>[\[\]{}():]|True|False|None|nan)"
    r"|(?P<end>\Z)"
    # What NumPy puts around a list. The bracket that closes it is taken with the type.
    r"|array\((?=\[)|dtype=[\w'<>|]++\))"
)
_IN_JSON = {"(": "[", ")": "]", "True": "true", "False": "false", "None": "null", "nan": "null"}
_ESCAPE = re.compile(r"\\(.)")


def as_json(printed: str) -> str:
    """Raises ValueError for what is no such literal.

    Python's own parser gets one string at a time. Given the whole, it would take a hundred times its size, and would
    join two strings between which NumPy prints no comma.
    """
    tokens: list[str] = []
    position = 0
    while (match := _TOKEN.match(printed, position)) and match.lastgroup != "end":
        position = match.end()
        if match.lastgroup is None:
            continue
        token = match[match.lastgroup]
        if match.lastgroup == "text":
            token = json.dumps(_unquoted(token))
        elif token.endswith("."):
            token += "0"
        token = _IN_JSON.get(token, token)
        if tokens and tokens[-1] not in ("[", "{", ":") and token not in ("]", "}", ":"):
            tokens.append(",")
        tokens.append(token)
    if match is None:
        raise ValueError(f"no Python literal at character {position}")
    return "".join(tokens)


def _unquoted(quoted: str) -> str:
    if "\\" not in quoted:
        return quoted[1:-1]
    # Python keeps the backslash of an unknown escape too, but prints a warning.
    quoted = _ESCAPE.sub(lambda escape: escape[0] if escape[1] in "\\'\"abfnrtvxuU0123" else "\\" + escape[0], quoted)
    try:
        return str(ast.literal_eval(quoted))
    except SyntaxError as error:
        raise ValueError(error.msg) from None
