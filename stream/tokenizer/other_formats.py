"""What to tell someone whose model has its tokenizer in another format than tokenizer.json."""

from collections.abc import Iterable
from fnmatch import fnmatch

# By the file's name: its format, what transformers needs to read it, and code that loads it from the folder `m`.
_FORMATS = {
    "tekken*.json": (
        "Mistral's tekken format (use transformers 5 to convert it, and then --bos for plain text)",
        "mistral-common",
        "from transformers.integrations.mistral import convert_tekken_tokenizer as load; t = load('{folder}/{name}')",
    ),
    "*.model": (
        "SentencePiece's format (without its tokenizer_config.json beside it, plain text will need --bos)",
        "sentencepiece protobuf",
        "from transformers import AutoTokenizer; t = AutoTokenizer.from_pretrained('{folder}')",
    ),
}


def conversion_for(names: Iterable[str], folder: str) -> str | None:
    """`names` are the files of a model that has no tokenizer.json."""
    for name in sorted(names, key=lambda name: not name.startswith("tekken")):
        for pattern, (format, needs, code) in _FORMATS.items():
            if fnmatch(name, pattern):
                program = code.format(folder=folder, name=name) + "; t.save_pretrained('converted')"
                steps = f'pip install transformers {needs}; python -c "{program}"'
                return f"{name} is in {format}, and a tokenizer.json is needed. Make one in ./converted with: {steps}"
    return None
