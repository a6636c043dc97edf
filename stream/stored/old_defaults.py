"""What runs of format versions 1 and 2 did unasked, as values of today's options. A resumed run goes on with them."""

from typing import Any

from stream.parsing.shapes import FINE_TUNING
from stream.parsing.spellings import CHOSEN_KEYS, MEDIA_KEYS
from stream.stored import version_1
from stream.stored.state import Ledger

# The options that could not be left unset then.
_ALWAYS_RECORDED = ("as_chat", "parse_special")


def record_old_defaults(ledger: Ledger, stored: version_1.Ledger) -> None:
    """Move them into `ledger.implied`. It was converted from `stored`, whose counts show what some of them came to."""
    run = {"as_chat": False, "eos": None, "overlong": None} | ledger.settings
    ledger.settings = ledger.settings | dict.fromkeys(_ALWAYS_RECORDED)
    ledger.implied = {"": {"add_tokens": False} | ({} if ledger.mix else _implied(run, stored.stats))}
    if run.get("max_tokens") or ledger.mix:
        ledger.implied[""] |= {"take": "start", "allow_short": True}
    if run.get("validation"):
        ledger.implied[""] |= {"validation_by": "record", "validation_seed": run["seed"]}
    # What its messages may have offered, and the shape by which lines of pairs are read as they were.
    ledger.offered = ["shape", *(f"ignore_fields {key}" for key in (*MEDIA_KEYS, *CHOSEN_KEYS))]
    for source in ledger.mix:
        counts = getattr(stored.stats, "by_source", {}).get(source["name"], version_1.Stats())
        ledger.implied[source["name"]] = _implied(run | source, counts)
        for name in _ALWAYS_RECORDED:
            source.pop(name, None)


def _implied(settings: dict[str, Any], counts: version_1.Stats) -> dict[str, Any]:
    implied = {"split_turns": False, **{name: settings[name] for name in _ALWAYS_RECORDED}}
    if settings["eos"] is None and not settings["no_eos"]:
        implied["eos"] = "eos_token"
    if settings["overlong"] is None and counts.shape:
        is_masked = counts.shape in FINE_TUNING or (
            counts.shape == "input_ids" and counts.tokens_trained < counts.tokens_out
        )
        implied["overlong"] = "drop" if is_masked else "split"
    is_plain = counts.shape == "text" or (counts.shape in ("alpaca", "completion") and not settings["as_chat"])
    if is_plain and "config-disagrees" in counts.records_noted and not counts.bos:
        implied["no_bos"] = True
    return implied
