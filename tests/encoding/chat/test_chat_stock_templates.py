"""TRL's stock templates, against transformers' renderings and the tagged twins that TRL wrote for them."""

import re

import pytest
from chat_kit import calling, dialogue, encode, record_of, shown
from stock_kit import ACCEPTED, FOLDER, TOOLS, VARIABLES, stock_model
from support import imported

jinja_utils = imported("transformers.utils.chat_template_utils")
PLAIN = dialogue("OTHER1", "OWN1", "OTHER2", "OWN2", "OTHER3", "OWN3")
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "OTHER4"}
CASES = {
    "plain": (PLAIN, None),
    "system": ([{"role": "system", "content": "OTHER0"}, *PLAIN], None),
    "reasoning": (
        [turn | {"reasoning_content": f"OWN{i + 4}"} if i % 2 else turn for i, turn in enumerate(PLAIN)],
        None,
    ),
    "tools": ([PLAIN[0], calling({"city": "OWN7"}, reasoning_content="OWN8"), RESULT, *PLAIN[1:4]], TOOLS),
    "call last": ([*PLAIN[:3], calling({"city": "OWN7"})], TOOLS),
}


def reference(name, turns, tools):
    """transformers' text and generation spans; nothing if it fails or loses a text."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    for messages in (turns, as_parts):
        try:
            [text], [spans] = jinja_utils.render_jinja_template(
                [messages], tools, chat_template=source, return_assistant_tokens_mask=True, **VARIABLES
            )
        except Exception:
            continue
        if all(word in text for word in re.findall(r"OTHER[0-4]|OWN[1237]", str(turns))):
            return text, spans
    return None, None


def bare(marked):
    return re.sub("[«»]", "", marked)


def essence(trained):
    """Trained text without what twins disagree on: whitespace, reasoning markers, an EOS after the last turn.

    Also a header that follows a tool's result, which no prompt supplies.
    """
    return re.sub(r"\s|(?<=response>)<\|turn>model|</?think>|</s>$", "", trained)


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_text_and_mask_of_one_rendering(name):
    results = encode(stock_model(name, split_turns=False), [record_of(*case) for case in CASES.values()])
    for (case, (turns, tools)), marked in zip(CASES.items(), map(shown, results), strict=True):
        text, own_spans = reference(name, turns, tools)
        if "«" not in marked:  # Whether it may be refused is tested with the answers as they are served.
            assert case != "plain"
            continue
        # What transformers cannot render may still be kept, in another form.
        assert text in (None, bare(marked)), case
        trained = "".join(re.findall("«(.*?)»", marked, re.DOTALL))
        assert "OTHER" not in trained, case
        assert re.findall(r"OWN\d", trained) == re.findall(r"OWN\d", marked), case
        if text and not own_spans and (FOLDER / f"{name}_training.jinja").exists():
            twin_text, spans = reference(f"{name}_training", turns, tools)
            # Some twins add a stop token at the very end, and some keep reasoning that the original drops.
            if twin_text and twin_text.startswith(text):
                assert essence(trained) == essence("".join(text[start:end] for start, end in spans)), case


@pytest.mark.parametrize("name", ACCEPTED)
def test_repeated_and_imitating_contents_do_not_move_the_mask(name):
    text, _ = reference(name, PLAIN, None)
    imitation = re.sub("</?think>", "", text[text.index("OTHER1") : text.index("OWN2")]) + "."
    conversations = PLAIN, dialogue(*["same"] * 6), dialogue(*[imitation] * 6)
    marked, *others = map(shown, encode(stock_model(name), list(map(record_of, conversations))))
    assert "«" in marked
    for content, found in zip(("same", imitation), others, strict=True):
        expected = re.sub(r"(OTHER|OWN)\d", lambda _, content=content: content, marked)
        # A template may itself reject or cut out its markers in a message, or break them with a space.
        assert found.replace("< |", "<|") in (
            expected,
            *(["template-error", "template-omits-turn"] if content is imitation else []),
        )


def test_every_stock_template_is_accepted():
    assert sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training")) == ACCEPTED
