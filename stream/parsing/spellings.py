"""How the formats in use spell each part of a fine-tuning record. A new spelling is a new entry here.

They are those of OpenAI (chat and Responses), Anthropic, ShareGPT, TRL, axolotl, LLaMA-Factory, ms-swift, verl,
xtuner, NeMo and OpenRouter. Where several keys are listed, the first that a record has is used.
"""

# --- Where a record has its text

TURNS_KEYS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns")
QUESTION_KEYS = (
    *("prompt", "instruction", "question", "query", "problem", "input", "inputs"),
    *("human", "user", "message_1", "INSTRUCTION"),
)
_WHOLE_ANSWER_KEYS = ("completion", "response", "output", "generation", "assistant", "message_2", "RESPONSE")
# Beside a whole answer, these often hold only the result at which it arrives.
RESULT_KEYS = ("solution", "answer", "answers", "target", "targets")
ANSWER_KEYS = (*_WHOLE_ANSWER_KEYS, *RESULT_KEYS)
# One text in stretches, each a `text` with a switch or a rating.
SEGMENTS_KEY = "segments"
# A list whose turns differ in one of these is a table of several conversations.
CONVERSATION_ID_KEYS = tuple(f"{name}_id" for name in ("conversation", "conv", "chat", "dialog", "dialogue", "session"))

# --- In a turn

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "refusal")
# Beside a content these may mean anything, so they count only in its place.
SPARE_CONTENT_KEYS = ("text", "message", "utterance")
CALL_KEYS = ("tool_calls", "function_call", "tool_call")
# Gemma's form has the results in the turn that made the calls, and that turn's content follows them.
RESULTS_KEY = "tool_responses"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# OpenRouter's list of parts. The first of these keys that any part has holds the reasoning; encrypted parts have none.
DETAILS_KEY, DETAIL_TEXT_KEYS = "reasoning_details", ("text", "summary")
# The content of a turn with this key and value is reasoning, as in OpenAI's harmony format.
REASONING_CHANNEL = "channel", "analysis"

# A closed list: under any other name, an assistant's turns would go untrained without a word. Case does not matter.
# The content of a "call" turn is a tool call, which joins the assistant's turn before it.
_ROLE_NAMES = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "ai"),
    "system": (),
    "developer": (),
    "tool": (
        *("function", "ipython", "environment", "observation", "observations"),
        *("tool_response", "tool_result", "function_response", "function-response"),
    ),
}
_CALL_ROLES = ("tool_call", "function_call", "function-call")
ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in (role, *names)}
ROLES |= dict.fromkeys(_CALL_ROLES, "call")

# --- In a typed part of a turn's content

# What each type holds, and the keys under which it may hold it. A call may also be the part itself.
_TEXT = "text", ("text", "value", "content", "refusal")
_REASONING = "reasoning", ("thinking", "text", "value", "reasoning", "content", "summary")
_CALL = "call", ("value", "tool_call")
_RESULT = "result", ("content", "output", "value", "response")
PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), _TEXT),
    **dict.fromkeys(("reasoning", "thinking", "reasoning_text", "summary_text"), _REASONING),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), _CALL),
    **dict.fromkeys(("tool_result", "tool_response", "function_call_output"), _RESULT),
}
ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")
CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "id")
# What a tool's schema may call a whole number.
INTEGER_TYPES = ("integer", "int")

# --- Switches, which keep something out of the loss when they are false or 0

SWITCHES = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
# Under --loss-weights data, these may be any number from 0.
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "sample_weight")
REASONING_WEIGHT_KEY = "reasoning_weight"
# This one does so when it is true.
INVERTED_SWITCH = "masked"
# Lists of {"begin_offset", "end_offset", "train"} over a turn's content or reasoning. The end is included.
RANGE_SWITCHES = {"train_detail": "text", "training_detail": "text", "reasoning_training_detail": "reasoning"}
# On a record: one value for all of it, or a list with one for each turn.
RECORD_SWITCHES = (*SWITCHES, INVERTED_SWITCH, "sample_weight", "message_loss_mask")
# NeMo's name for the role that is not trained.
MASKED_ROLE_KEY = "mask"

# --- Beside the turns

# These count in a turn too.
TOOL_KEYS = ("tools", "functions", "tool_defs", "tool_definitions", "tool_schemas", "tool_list", "available_tools")
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "instructions")
HISTORY_KEY = "history"
VARIABLES_KEY = "chat_template_kwargs"
VARIABLE_KEYS = ("enable_thinking", "reasoning_effort")
# More of the prompt.
CONTEXT_KEYS = ("input", "context")
# These count only beside a question and an answer that were found by their looser names.
PASSAGE_KEYS = ("article", "passage")
UNPLACED_KEYS = ("choices", "options", "explanation", "rationale", "reflection", "corrected", "revision")
# A field whose name has one of these words may be the reasoning of the answer beside it, or a judge's.
REASONING_WORDS = ("reasoning", "thinking", "thought", "thoughts", "cot")
RATING_KEYS = ("label", "kto_tag")
CHOSEN_KEYS = ("chosen", "chosen_messages", "chosen_response", "preferred_output")
REJECTED_KEYS = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")
MARGIN_KEY = "margin"
# These count in a turn too.
MEDIA_KEYS = tuple(
    medium + ending
    for medium in ("image", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths")
)

RECORD_KEYS = (
    *(*TOOL_KEYS, *SYSTEM_KEYS, HISTORY_KEY, VARIABLES_KEY, *VARIABLE_KEYS, *CONTEXT_KEYS),
    *(*RATING_KEYS, *CHOSEN_KEYS, *REJECTED_KEYS, *MEDIA_KEYS, *RECORD_SWITCHES, *REASONING_KEYS, MASKED_ROLE_KEY),
)

# --- Names for --ignore-fields that are no single key

REASONING = "reasoning"
TOOLS = "tools"
CALL_TEXT = "call_text"
RESULT_ID = "tool_call_id"
# Before a key: only on turns that are no answers.
PROMPT_PREFIX = "prompt."
