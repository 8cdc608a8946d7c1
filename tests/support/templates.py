"""Small chat templates that behave as those of five families do, and a byte-level tokenizer for any template."""

import re
from functools import cache

import tokenizers
import transformers

from tests.support.commands import REPOSITORY

REAL = REPOSITORY / ".venv/trl/trl/chat_templates"  # `make test-full` puts TRL's copies of the published ones here.
_MARKUP = r"<\|[\w:]+\|>|<\|\w+>|<\w+\|>|<｜[^｜<>]+｜>|</?(?:think|tool_call)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
BAR, GAP = "\uff5c", "\u2581"
R1_END = f"<{BAR}end{GAP}of{GAP}sentence{BAR}>"

OWN = {
    "llama3_1": """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for turn in messages -%}
        {{ '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\\n\\n' }}{% if 'tool_calls' in turn -%}
        {% set call = turn.tool_calls[0].function -%}
        {"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
        {%- elif turn.role == 'tool' %}{{ turn.content | tojson }}{% else %}{{ turn.content | trim }}
        {%- endif %}<|eot_id|>{% endfor %}{% if add_generation_prompt -%}
        {{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}""",
    # It keeps only the thoughts since the last question, and gives the last turn an empty one.
    "qwen3": """{% if tools %}{{ tools | tojson }}{% endif %}{% for turn in messages -%}
        {{ '<|im_start|>' ~ turn.role ~ '\\n' }}{% set parts = turn.content.split('</think>') -%}
        {% set thought = turn.reasoning_content or (parts[0] | replace('<think>', '') | trim if parts[1:] else '') -%}
        {% set is_recent = not messages[loop.index:] | selectattr('role', 'eq', 'user') | list -%}
        {% if turn.role == 'assistant' and is_recent and (thought or loop.last) -%}
        {{ '<think>\\n' ~ thought ~ '\\n</think>\\n\\n' }}{% endif %}{{ parts[-1] | trim }}
        {%- for call in turn.tool_calls -%}
        {{ '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' }}{% endfor -%}
        {{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    "gemma": """{{ bos_token }}{% for turn in messages %}{% if turn.role not in ('user', 'assistant') -%}
        {{ raise_exception('no such role') }}{% endif -%}
        {{ '<start_of_turn>' ~ turn.role | replace('assistant', 'model') ~ '\\n' -}}
        {{ turn.content | trim ~ '<end_of_turn>\\n' }}
        {%- endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}""",
    # It has no generation prompt, moves the tools to the last question, and is strict about ids, as the older ones are.
    "mistral_medium_3_5": """{{ bos_token }}{% for turn in messages %}{% if turn.role == 'user' -%}
        {% if tools and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list -%}
        [AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}[INST] {{ turn.content }}[/INST]
        {%- elif turn.tool_calls %}{% set call = turn.tool_calls[0] %}{% if call.id | length != 9 -%}
        {{ raise_exception('ids have nine characters') }}{% endif -%}
        [TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{{ eos_token }}
        {%- elif turn.role == 'tool' %}[TOOL_RESULTS] {{ turn.content }} {{ turn.tool_call_id }}[/TOOL_RESULTS]
        {%- else %}{{ turn.content | trim }}{{ eos_token }}{% endif %}{% endfor %}""",
    # It drops every thought, and yet its generation prompt opens one.
    "deepseek_r1_distill": f"""{{{{ bos_token }}}}{{% for turn in messages %}}{{% if turn.role == 'user' -%}}
        <{BAR}User{BAR}>{{{{ turn.content }}}}{{% else -%}}
        <{BAR}Assistant{BAR}>{{{{ turn.content.split('</think>')[-1] }}}}{R1_END}{{% endif %}}{{% endfor -%}}
        {{% if add_generation_prompt %}}{{{{ '<{BAR}Assistant{BAR}><think>\\n' }}}}{{% endif %}}""",
}


@cache
def _trained():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    core.train([str(REPOSITORY / "configs/demo/handbook.txt")], trainer)
    return core.to_str()


def byte_tokenizer(template=None):
    """It opens a text with <s>, and each piece of the template's markup is one token."""
    core = tokenizers.Tokenizer.from_str(_trained())
    core.add_special_tokens(["<s>", "</s>", *sorted({*re.findall(_MARKUP, template or "")})])
    opening = [("<s>", core.token_to_id("<s>"))]
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=opening)
    result = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    result.chat_template = template
    return result
