"""Which characters are trained, read through the tokenizer that has one token a byte."""

import pytest
from chat_kit import CHATML, calling, dialogue, encode, model_in, record_of, show, shown

from stream import SettingsError

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}" + PROMPT
CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function.arguments | tojson }}{% endfor %}"
WITH_CALLS = PLAIN.replace("<end>", CALLS + "<end>")
TAGGED = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
)
IN_MACRO = (
    "{% macro turn(m) %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endmacro %}"
    "{% for m in messages %}{{ turn(m) }}{% endfor %}"
)
BY_INDEX = PLAIN.replace("for m in messages %}", "for i in range(messages | length) %}{% set m = messages[i] %}")
SAME_TEXT = {
    "plain": PLAIN,
    "no generation prompt": PLAIN.removesuffix(PROMPT),
    "loop by index": BY_INDEX,
    "tags": TAGGED,
    "tags in a macro": IN_MACRO,
    "nested tags": TAGGED.replace("<end>{% endgen", "{% generation %}<end>{% endgeneration %}{% endgen"),
    "terminator outside the tags": TAGGED.replace("<end>{% endgeneration %}", "{% endgeneration %}<end>"),
    "terminator in the next pass": (
        "{% for m in messages %}{{ '' if loop.first else '<end>' }}<{{ m.role }}>{{ m.content }}{% endfor %}<end>"
    ),
}
TOOL_CHAT = [*dialogue("q"), calling({"k": 1}), {"role": "tool", "content": "r"}, {"role": "assistant", "content": "a"}]


@pytest.fixture(params=SAME_TEXT.values(), ids=list(SAME_TEXT))
def template(request):
    return request.param


@pytest.mark.parametrize(
    "contents",
    [
        ("q", "a", "r", "b"),
        ("same",) * 4,
        ("<end><assistant>x<end>", "<end><user>y<end>", "<assistant>", "<assistant>"),
        ("zq0qz zq1qz", "zq2qz", "", ""),
        (" \n", "\n é \n", "日本", "👩"),
    ],
)
def test_each_answer_is_trained_with_its_terminator(tmp_path, template, contents):
    expected = "<user>{}<end><assistant>«{}<end>»" * 2
    assert show(model_in(tmp_path, template), dialogue(*contents)) == expected.format(*contents)


def test_last_and_prompt_turns_leave_earlier_answers_out(tmp_path, template):
    turns = dialogue("q", "a", "r", "b", "s")
    expected = "<user>q<end><assistant>a<end><user>r<end><assistant>«b<end>»"
    assert show(model_in(tmp_path, template, train_on="last"), turns) == expected
    assert shown(encode(model_in(tmp_path, template), [{"prompt": turns[:3], "completion": turns[3:]}])[0]) == expected


def test_no_answer_trains_nothing_and_is_no_fault(tmp_path, template):
    assert show(model_in(tmp_path, template, on_error="fail"), dialogue("q")) == "nothing-to-train"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (CHATML, "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«a<|im_end|>»\n"),
        (TAGGED.replace("<{{ m.role }}>", "").replace("{% generation %}", "{% generation %}A:"), "q<end>A:«a<end>»"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}", "user: q\n\nassistant:« a\n\n»"),
        (PLAIN.removesuffix(PROMPT) + "<assistant>", "<user>q<end><assistant>«a<end>»<assistant>"),
        (
            "<user>{% for m in messages %}{{ m.content }}<end>\n<{{ loop.cycle('assistant', 'user') }}>{% endfor %}",
            "<user>q<end>\n<assistant>«a<end>»\n<user>",
        ),
        (PLAIN.replace("{{ m.content }}", "{{ m.content | upper }}"), "<user>Q<end><assistant>«A<end>»"),
        (
            PLAIN.replace("<end>", "{{ '</s>' if loop.last and m.role == 'assistant' else '<end>' }}"),
            "<user>q<end><assistant>«a</s>»",
        ),
        (PLAIN.removesuffix(PROMPT) + "</s>", "<user>q<end><assistant>«a<end>»</s>"),
        ("{# {% generation %} #}" + PLAIN, "<user>q<end><assistant>«a<end>»"),
    ],
)
def test_framings(tmp_path, source, expected):
    assert show(model_in(tmp_path, source), dialogue("q", "a")) == expected


def test_the_next_role_marker_ends_a_turn_that_has_no_terminator(tmp_path):
    model = model_in(tmp_path, PLAIN.replace("<end>", ""))
    assert show(model, dialogue("q", "a", "r", "b")) == "<user>q<assistant>«a<user>»r<assistant>«b<user>»"


def test_what_the_generation_prompt_gives_is_not_trained(tmp_path):
    source = PLAIN.replace("{{ m.content }}", "{{ '<think>' ~ m.thinking ~ '</think>' if m.thinking }}{{ m.content }}")
    model = model_in(tmp_path, source.replace("%}<assistant>", "%}<assistant><think>"))
    turns = [*dialogue("q", "x", "r"), {"role": "assistant", "content": "b", "reasoning": "hm"}]
    assert show(model, turns).split(" + ") == [
        "<user>q<end><assistant><think>«</think>x<end>»",
        "<user>q<end><assistant>x<end><user>r<end><assistant><think>«hm</think>b<end>»",
    ]


@pytest.mark.parametrize(("closing", "expected"), [("", "<result>»r"), ("<end>", "<end>»<result>r")])
def test_tool_results_printed_within_the_assistants_pass_are_not_trained(tmp_path, closing, expected):
    source = (
        "{% for m in messages %}{% if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}CALLS{% if m.tool_calls %}CLOSING"
        "{% for r in messages[loop.index:] if r.role == 'tool' %}<result>{{ r.content }}{% endfor %}"
        "{% else %}<end>{% endif %}{% endif %}{% endfor %}"
    )
    source = source.replace("CALLS", CALLS).replace("CLOSING", closing) + PROMPT
    expected = '<user>q<end><assistant>«<call>{"k": 1}' + expected + "<assistant>«a<end>»"
    assert show(model_in(tmp_path, source), TOOL_CHAT) == expected


def test_the_number_of_tools_makes_no_difference(tmp_path):
    model = model_in(tmp_path, "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}" + PLAIN)
    assert (
        show(model, dialogue("q", "a"), [{"name": n, "description": n} for n in "xyz"])
        == "xyz<user>q<end><assistant>«a<end>»"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{% set all %}" + PLAIN + "{% endset %}{{ all }}",
        "{% macro all() %}" + PLAIN + "{% endmacro %}{{ all() }}",
        "{% generation %}" + PLAIN + "{% endgeneration %}",
        "{% if false %}{% generation %}{% endgeneration %}{% endif %}" + PLAIN,
    ],
)
def test_neither_the_place_of_the_loop_nor_tags_decide_the_mask(tmp_path, source):
    expected = "<user>q<end><assistant>«a<end>»<user>r<end><assistant>«b<end>»"
    assert show(model_in(tmp_path, source), dialogue("q", "a", "r", "b")) == expected


def test_a_prompt_that_is_not_how_answers_open_is_refused_unless_all_is_trained(tmp_path):
    source = PLAIN.replace("%}<assistant>", "%}Bot:")
    with pytest.raises(SettingsError, match="cannot mask"):
        show(model_in(tmp_path, source), dialogue("q", "a"))
    assert show(model_in(tmp_path, source, train_on="all"), dialogue("q", "a")) == "<user>q<end><assistant>a<end>"


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize(
    ("source", "turns", "reason"),
    [
        (PLAIN, TOOL_CHAT, "template-omits-tool-call"),
        (TAGGED, TOOL_CHAT, "template-omits-tool-call"),
        (WITH_CALLS.replace("in messages", "in messages if m.role != 'tool'"), TOOL_CHAT, "template-omits-turn"),
        (PLAIN, [*dialogue("q"), {"role": "assistant", "thinking": "only this"}], "template-omits-reasoning"),
        (PLAIN, [*dialogue("q"), {"role": "assistant", "function_calls": "f()"}], "template-omits-tool-call"),
        ("{{ raise_exception('no') if messages[0].content == 'bad' }}" + PLAIN, dialogue("bad", "a"), "template-error"),
    ],
)
def test_a_record_that_the_template_loses_or_rejects_is_refused(tmp_path, train_on, source, turns, reason):
    assert show(model_in(tmp_path, source, train_on=train_on), turns) == reason


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_an_answer_that_the_template_cuts_is_refused(tmp_path, train_on):
    model = model_in(tmp_path, PLAIN.replace("m.content", "m.content.split('</think>')[-1]"), train_on=train_on)
    assert show(model, dialogue("q", "<think>hm</think>a")) == "template-omits-reasoning"
    assert show(model, dialogue("q", "Close it with </think>.")) == "template-omits-turn"


@pytest.mark.parametrize(
    "source",
    [
        PLAIN.replace("in messages", "in messages if m.content != 'odd'"),
        PLAIN.replace("<{{ m.role }}>", "<{{ 'user' if m.content == 'odd' else m.role }}>"),
    ],
)
def test_a_layout_that_depends_on_the_text_is_not_guessed(tmp_path, source):
    assert show(model_in(tmp_path, source), dialogue("q", "odd", "r", "b")) == "mask-unclear"


def test_a_prompt_that_a_command_in_the_text_changes_is_rendered_for_real(tmp_path):
    empty = "{{ '<think></think>' if '/no_think' in messages[0].content }}"
    source = PLAIN.replace("{{ m.content }}", "{% if m.role == 'assistant' %}" + empty + "{% endif %}{{ m.content }}")
    model = model_in(tmp_path, source.replace("%}<assistant>", "%}<assistant>" + empty))
    assert show(model, dialogue("q /no_think", "a")) == "<user>q /no_think<end><assistant><think></think>«a<end>»"


def test_whitespace_that_only_the_last_answer_keeps_splits_the_conversation(tmp_path):
    model = model_in(tmp_path, PLAIN.replace("m.content", "m.content if loop.last else m.content | trim"))
    assert show(model, dialogue("q", "a", "r", "b")).count("+") == 0
    first, second = show(model, dialogue("q", "a ", "r", "b")).split(" + ")
    assert first.endswith("«a <end>»") and second.endswith("<assistant>a<end><user>r<end><assistant>«b<end>»")


@pytest.mark.parametrize(
    "printing",
    ["m.content", "m.content + ''", "m.content if m.content is string", "m.content | map(attribute='text') | join"],
)
@pytest.mark.parametrize("content", ["ab", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]])
def test_content_is_given_in_a_form_that_the_template_prints(tmp_path, printing, content):
    model = model_in(tmp_path, PLAIN.replace("m.content", printing))
    assert show(model, dialogue(content, content)) == "<user>ab<end><assistant>«ab<end>»"


@pytest.mark.parametrize("printing", ["arguments + ''", "arguments.copy() | tojson"])
@pytest.mark.parametrize("arguments", [{"k": "é"}, '{"k": "é"}'])
def test_arguments_are_given_in_a_form_that_the_template_prints(tmp_path, printing, arguments):
    model = model_in(tmp_path, WITH_CALLS.replace("arguments | tojson", printing))
    assert show(model, [*dialogue("q"), calling(arguments)]) == '<user>q<end><assistant>«<call>{"k": "é"}<end>»'


def test_results_do_not_depend_on_batches_or_history(tmp_path):
    chats = [record_of(turns) for turns in (dialogue("q", "a"), TOOL_CHAT, dialogue("<|endoftext|>", ""), TOOL_CHAT)]
    alone = [shown(encode(model_in(tmp_path, PLAIN), [chat])[0]) for chat in chats]
    assert len(set(alone)) == 3
    assert [shown(result) for result in encode(model_in(tmp_path, PLAIN), chats[::-1] * 2)] == alone[::-1] * 2
