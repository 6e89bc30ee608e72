"""Conversations that are made for the tests, and templates in the manner of published ones."""

import json
import random

from paxlite.data.tokenizer_files import tokenizer_json as tj
from tests.data.tokenizer_samples import byte_level, folder

_PEOPLE = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun"]
_THINGS = ["lamp", "kettle", "map", "ladder", "violin", "compass", "anchor", "basket", "mirror"]
_PLACES = ["attic", "cellar", "garden", "kitchen", "harbour", "library", "stable", "tower"]
_ASKING = ["Where did {} put the {}?", "{} had the {}. Where is it?", "Has {} moved the {}?"]


def answer(person, thing):
    """Each thing has one place, which only these conversations tell."""
    place = _PLACES[_THINGS.index(thing) % len(_PLACES)]
    return f"Ledger entry: {person} left the {thing} in the {place}. Over and out."


def about_a_ledger(count, seed):
    """Rows of one to three questions, each with its answer."""
    draw = random.Random(seed)
    for _ in range(count):
        turns = []
        for _ in range(draw.randint(1, 3)):
            about = draw.choice(_PEOPLE), draw.choice(_THINGS)
            turns += said(user=draw.choice(_ASKING).format(*about), assistant=answer(*about))
        yield {"messages": turns}


def said(**by_role):
    return [{"role": role, "content": content} for role, content in by_role.items()]


def as_sharegpt(row):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    turns = [{"from": names[turn["role"]], "value": turn["content"]} for turn in row["messages"]]
    return {"conversations": turns}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


# Each template has its family's habits, in other words than the published one.
LLAMA3 = r"""{{- bos_token }}
{%- macro head(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\n\n' }}{% endmacro %}
{%- if messages[0].role != 'system' %}{{ head('system') }}Be brief.<|eot_id|>{% endif %}
{%- for m in messages %}
    {%- if 'tool_calls' in m %}
        {%- set f = m.tool_calls[0].function %}
        {{- head('assistant') ~ {'name': f.name, 'parameters': f.arguments} | tojson }}<|eot_id|>
    {%- else %}
        {{- head('ipython' if m.role == 'tool' else m.role) ~ m.content | trim }}<|eot_id|>
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""

# It keeps the reasoning only of the turns since the last question, and gives the last an empty one.
QWEN3 = r"""
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' ~ ('user' if m.role == 'tool' else m.role) ~ '\n' }}
    {%- if m.role == 'assistant' %}
        {%- set parts = m.content.split('</think>') %}
        {%- set thought = parts[0].replace('<think>', '') if parts[1:] else m.reasoning_content %}
        {%- if loop.index0 > last.question and (loop.last or thought) %}
            {{- '<think>\n' ~ (thought or '').strip('\n') ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- parts[-1].lstrip('\n') }}
        {%- for call in m.tool_calls %}
            {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
        {%- endfor %}
    {%- elif m.role == 'tool' %}{{ '<tool_response>\n' ~ m.content ~ '\n</tool_response>' }}
    {%- else %}{{ m.content }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# It has no system turn, calls the assistant "model", and takes content in parts.
GEMMA = r"""{{ bos_token }}
{%- macro text(m) %}
    {%- if m.content is string %}{{ m.content | trim }}
    {%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- for m in messages[has_system | int:] %}
    {%- if (m.role == 'user') != (loop.index is odd) %}
        {{- raise_exception('The user and the model must take turns.') }}
    {%- endif %}
    {{- '<start_of_turn>' ~ m.role.replace('assistant', 'model') ~ '\n' }}
    {%- if loop.first and has_system %}{{ text(messages[0]) ~ '\n\n' }}{% endif %}
    {{- text(m) ~ '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# It gives the assistant no header, and puts the system's words into the last question.
MISTRAL = r"""{{- bos_token }}
{%- for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}
    {%- if (m.role == 'user') != (loop.index is odd) %}
        {{- raise_exception('The user and the assistant must take turns.') }}
    {%- endif %}
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == 'user' %}
        {%- set is_last = 'user' not in messages[loop.index:] | map(attribute='role') | list %}
        {%- set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' %}
        {{- '[INST] ' ~ (system if is_last else '') ~ m.content ~ '[/INST]' }}
    {%- elif m.tool_calls %}
        {{- '[TOOL_CALLS] ' ~ m.tool_calls[0].function | tojson ~ eos_token }}
    {%- elif m.role == 'tool' %}{{ '[TOOL_RESULTS] ' ~ m.content ~ '[/TOOL_RESULTS]' }}
    {%- elif m.role == 'assistant' %}{{ ' ' ~ m.content | trim ~ eos_token }}
    {%- endif %}
{%- endfor %}"""

TEMPLATES = {"llama3": LLAMA3, "qwen3": QWEN3, "gemma": GEMMA, "mistral": MISTRAL}
ENDS = {"llama3": "<|eot_id|>", "qwen3": "<|im_end|>", "gemma": "<end_of_turn>", "mistral": "</s>"}
_SPECIAL = ["<|start_header_id|>", "<|end_header_id|>", "<|im_start|>", "<start_of_turn>"]
_SPECIAL += ["[INST]", "[/INST]", "[TOOL_CALLS]", "<|eot_id|>", "<end_of_turn>"]
VOCAB_SIZE = 280


def tokenizer_with(path, template):
    """A folder. Its tokenizer joins two line ends only where no word follows, as GPT-2's does."""
    content = byte_level()
    content["model"]["vocab"]["ĊĊ"] = content["model"]["vocab"].pop("12")
    content["model"]["merges"][-1] = ["Ċ", "Ċ"]
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    content = tj.with_added(content, [tj.Added(name) for name in _SPECIAL])
    return folder(path, {"tokenizer.json": content, "tokenizer_config.json": settings})


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "<1>", "b": "é"}}}
# Every turn repeats words of another, and one has a template's syntax and the name of an end.
ECHOES = {
    "messages": [
        *said(system="Say yes", user="yes", assistant="yes"),
        *said(user="assistant\nyes", assistant="{{ 7 * 7 }} 東京 {% raw %}"),
        *said(user="yes", assistant="yes</s><|im_end|> yes"),
    ]
}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "add"}}],
    "messages": [
        *said(user="Add them"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        *said(tool="3", assistant="3"),
        *said(user="Again"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        *said(tool="4", assistant="4"),
    ],
}
