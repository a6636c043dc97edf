"""Where templates are found, and what they can see and do."""

import datetime
import json

import pytest
from chat_kit import CHATML, dialogue, encode, ids_of, model_in, record_of, show, shown
from public_kit import manifest_of

import stream
from stream import SettingsError


def printed(folder, source, **options):
    return show(model_in(folder, source + "|{{ messages[0].content }}", train_on="all", **options), dialogue("q"))


def test_each_place_overrides_those_before(saved, tmp_path):
    def naming(name):
        return name + "|{{ tools or '' }}{{ messages[0].content }}"

    def found(config=None, **options):
        """The names of the templates that a record without tools, and one with, get."""
        model = {"tokenizer": saved(config)[0], "engine": "tokenizers", "train_on": "all"} | options
        records = [record_of(dialogue("q"), tools) for tools in (None, [{"name": "x"}])]
        return [shown(result).partition("|")[0] for result in encode(model, records)]

    with pytest.raises(SettingsError, match="has no chat template"):
        found()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": naming("processor")}))
    assert found() == ["processor"] * 2
    assert found({"chat_template": naming("config")}) == ["config"] * 2
    listed = {"chat_template": [{"name": name, "template": naming(name)} for name in ("rag", "tool_use", "default")]}
    assert found(listed) == ["default", "tool_use"]
    (tmp_path / "chat_template.jinja").write_text(naming("file"))
    assert found(listed) == ["file"] * 2
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(naming("tools"))
    assert found(listed) == ["file", "tools"]
    (tmp_path / "given.jinja").write_text(naming("flag"))
    assert found(listed, chat_template=tmp_path / "given.jinja") == ["flag"] * 2


def test_records_with_tools_take_the_tool_template(tmp_path):
    templates = {
        "default": CHATML,
        "tool_use": "{{ tools[0].function.name }}{{ tools[0].function.description }}" + CHATML,
    }
    model = model_in(tmp_path, None, "byte-level", {"chat_template": templates})
    [plain], [with_tools] = encode(model, [record_of(dialogue("q", "a"), tools) for tools in (None, [{"name": "x"}])])
    assert ids_of(with_tools)[1:] == ids_of(plain)
    assert with_tools.mask == b"\0" + plain.mask


def test_the_fingerprint_follows_the_text(tmp_path):
    def fingerprint(name, template=None, **options):
        model = model_in(tmp_path, template, **options)
        stream.pack_to_folder_sync([{"text": "a"}], tmp_path / name, pack_size=4, **model)
        return manifest_of(tmp_path / name)["tokenizer"].get("chat_template")

    prints = [fingerprint(str(number), text) for number, text in enumerate((None, "a", "a", "b"))]
    assert prints[0] is None
    assert prints[1] == prints[2] != prints[3]
    with pytest.raises(SettingsError, match="chat_template"):
        fingerprint("none", chat_template=tmp_path / "missing")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "has no chat template"),
        ("\n{% for %}", {}, "not valid: line 2"),
        ("{{ 1 | nonsense }}", {}, "not valid"),
        ("{% set n = namespace() %}{% set n.__html__ = 1 %}", {}, "private name"),
        ("{{ raise_exception('never') }}", {}, "never"),
        ("no turns at all", {}, "leaves out"),
        (CHATML, {"template_vars": {"messages": []}}, "may not set 'messages'"),
    ],
)
def test_an_unusable_template_is_refused(tmp_path, source, options, message):
    with pytest.raises(SettingsError, match=message):
        show(model_in(tmp_path, source, **options), dialogue("q", "a"))


def test_a_template_may_insist_on_a_system_turn(tmp_path):
    model = model_in(tmp_path, "{{ raise_exception('no') if messages[0].role != 'system' }}" + CHATML)
    assert "«a<|im_end|>»" in show(model, [{"role": "system", "content": "s"}, *dialogue("q", "a")])
    assert show(model, dialogue("q", "a")) == "template-error"


def test_the_dialect(tmp_path):
    source = "  {% for i in range(9) %}\n{% if i > 1 %}{% break %}{% endif %}{{ i }}{% endfor %}\n"
    source += "{{ dict(b='<é>', a=1) | tojson }}{{ documents }}{{ tools }}{{ '{}!'.format(add_generation_prompt) }}"
    assert printed(tmp_path, source) == '01{"b": "<é>", "a": 1}NoneNoneFalse!|q'


def test_variables_and_the_date(tmp_path):
    source = "{{ eos_token }} {{ mood }} {{ strftime_now('%d %b %Y %H:%M') }}"
    options = {"template_vars": {"mood": "calm", "eos_token": "E"}, "template_date": "2001-02-03"}
    assert printed(tmp_path, source, **options) == "E calm 03 Feb 2001 00:00|q"
    first_day = datetime.date.today()
    text = printed(tmp_path, "{{ eos_token }}{{ strftime_now('%Y-%m-%d') }}")
    assert text in {f"<|endoftext|>{day}|q" for day in (first_day, datetime.date.today())}


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].update(role='x')",
        "dict.update(messages[0], role='x')",
        "messages[0].__class__.__name__",
        "raise_exception.__globals__.keys()",
        "'{0.__class__.__name__}'.format(messages)",
        "namespace(_x=1)",
    ],
)
def test_the_sandbox_holds_on_every_rendering(tmp_path, expression):
    model = model_in(tmp_path, "{{ " + expression + " if messages[0].content == 'go' }}" + CHATML)
    assert list(map(shown, encode(model, [record_of(dialogue("go", "a"))] * 2))) == ["template-error"] * 2
