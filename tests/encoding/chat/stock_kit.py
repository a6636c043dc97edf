"""TRL's stock chat templates."""

from pathlib import Path

from support import imported

FOLDER = Path(imported("trl").__file__).parent / "chat_templates"
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
# Pinned, so that a template which comes to be refused fails its tests.
ACCEPTED = """
cohere cohere2 deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3 deepseekv3_v2 deepseekv3_v3 deepseekv3_v4
deepseekv3_v5 deepseekv3_v6 deepseekv4_1_flash deepseekv4_1_flash_1017 diffusion_gemma gemma gemma3 gemma4
gemma4_v10 gemma4_v2 gemma4_v3 gemma4_v4 gemma4_v5 gemma4_v6 gemma4_v7 gemma4_v8 gemma4_v9 glm4_7 glm4moe glm5
glm5_1 glm5_2 glm5_3 glm5_3_flash glm5_3_flash_v2 glm5_3_flash_v3 glm5_3_v2 gptoss idefics2 idefics3 inkling laguna
laguna_v2 laguna_v3 laguna_v4 lfm2 lfm2_2_5 lfm2_2_5_v2 lfm2_2_5_v3 lfm2_2_5_v4 lfm2_2_5_vl lfm2_2_5_vl_v2 lfm2_v2
lfm2_v3 llama3 llama3_1 llama3_1_v2 llama3_2 llava_next mistral mistral_large_4 mistral_large_4_v2
mistral_medium_3_5 mistral_medium_3_5_v2 mistral_v2 mistral_v3 muse_glimmer muse_glimmer_v2 muse_spark muse_spark_v2
muse_spark_v3 nemotron_3_5_lightning nemotron_3_nano nemotron_3_super nemotron_3_ultra olmo3_instruct
olmo3_instruct_v2 olmo3_instruct_v3 olmo3_think olmo3_think_v2 olmo3_think_v3 phi3 phi3_5 phi4 phi4_mini
phi4_mini_reasoning qwen2 qwen2_5 qwen2_5_base qwen2_5_v2 qwen2_5_vl qwen2_base qwen3 qwen3_5_nothink qwen3_5_think
qwen3_6 qwen3_6_v2 qwen3_8 qwen3_8_v2 qwen3_coder qwen3_coder_next qwen3_coder_v2 qwen3_instruct_2507
qwen3_instruct_2507_v2 qwen3_thinking_2507 qwen3_v2 qwen3_vl smollm2 smolvlm smolvlm_v2
""".split()  # noqa: SIM905

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "OTHER8"}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "OTHER9", "parameters": PARAMETERS}}
    for name in ("weather", "clock")
]


def stock_model(name, **options):
    model = {"tokenizer": "bytes", "engine": "tokenizers", "chat_template": FOLDER / f"{name}.jinja"}
    return model | {"template_vars": VARIABLES} | options
