"""Each family's way of writing a turn: its tokens, and a short chat template in its manner.

The templates keep the oddities that matter here, such as dropping calls or refusing two at once.
"""

import dataclasses
import json
import os
from pathlib import Path

from checkpoints import EOS, edit_json, write_tokenizer

import reasoning_core as rc


@dataclasses.dataclass(frozen=True)
class Family:
    template: str
    special: str
    """Its special tokens, with spaces between them."""
    plain: str = ""
    """Its added tokens that are not special."""
    eos: str = "</s>"
    """Its end-of-sequence tokens, of which the first ends a turn with calls."""
    thought: str = "<think>{}</think>"
    answer: str = "{}"

    def write_files(self, folder):
        special = dict.fromkeys([*self.special.split(), *self.eos.split()])
        write_tokenizer(folder, self.plain.split(), special)
        added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
        eos = [one["id"] for one in added if one["content"] in self.eos.split()]
        edit_json(folder / "generation_config.json", eos_token_id=[*eos, EOS], do_sample=True)
        edit_json(folder / "tokenizer_config.json", chat_template=self.template)
        return folder


def chat(question, turn, result, prompt, tools="{{ tools | tojson if tools }}"):
    return (
        tools
        + "{% for m in messages %}{% if m.role == 'assistant' %}"
        + turn
        + "{% elif m.role == 'tool' %}"
        + result
        + "{% else %}"
        + question
        + "{% endif %}{% endfor %}"
        + prompt
        + "{{ '' }}"
    ).replace("%}\n", "%}{{ '\\n' }}")


def each(call, between=""):
    gap = f"{{{{ {between!r} if not loop.last }}}}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + gap + "{% endfor %}"


def section(begin, call, end, between=""):
    return "{% if m.tool_calls %}" + begin + each(call, between) + end + "{% endif %}"


def pairs(pair):
    value = "{% set v = v if v is string else v | tojson %}"
    return "{% for k, v in f.arguments.items() %}" + value + pair + "{% endfor %}"


def chat_ml(turn, result="<tool_response>\n{{ m.content }}\n</tool_response>", opener="", **more):
    return chat(
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n",
        f"<|im_start|>assistant\n{turn}<|im_end|>\n",
        f"<|im_start|>user\n{result}<|im_end|>\n",
        f"<|im_start|>assistant\n{opener}",
        **more,
    )


TEXT, ARGUMENTS = "{{ m.content }}", "{{ f.arguments | tojson }}"
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
PADDED = THOUGHT.replace("<think>", "<think>\n").replace("</think>", "\n</think>\n\n")
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + ARGUMENTS + "}"
THINK, CHAT_ML = "<think> </think>", "<|im_start|> <|im_end|>"
QWEN = {
    "special": CHAT_ML,
    "plain": f"{THINK} <tool_call> </tool_call>",
    "eos": "<|im_end|>",
    "thought": "<think>\n{}\n</think>\n\n",
}
GLM = {
    "special": "<|assistant|>",
    "plain": f"{THINK} <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    "eos": "<|observation|> <|user|>",
}
MISTRAL = "[INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"


def wide(text):
    """DeepSeek's tokens have wide bars and low lines."""
    return text.replace("!", "\uff5c").replace("~", "\u2581")


def glm(gap):
    pair = "<arg_key>{{ k }}</arg_key>@<arg_value>{{ v }}</arg_value>@"
    call = "<tool_call>{{ f.name }}@" + pairs(pair) + "</tool_call>"
    turn = "<|assistant|>" + THOUGHT + TEXT + each(call.replace("@", gap), gap)
    return Family(chat("<|user|>" + TEXT, turn, "<|observation|>" + TEXT, "<|assistant|>"), **GLM)


def deepseek(call, between):
    """It lists no tools."""
    call = f"<!tool~call~begin!>{call}<!tool~call~end!>"
    calls = section("<!tool~calls~begin!>", call, "<!tool~calls~end!>", between)
    template = chat(
        "<!User!>" + TEXT, f"<!Assistant!>{TEXT}{calls}</s>", f"<!out!>{TEXT}", "<!Assistant!>", ""
    )
    tokens = "<!tool~calls~begin!> <!tool~calls~end!> <!tool~call~begin!> <!tool~call~end!>"
    return Family(wide(template), "", wide(f"{THINK} {tokens} <!tool~sep!> <!User!> <!Assistant!>"))


def mistral(calls, special, **more):
    """It refuses an id that is not nine characters long."""
    check = "{{ raise_exception('id') if m.tool_call_id | length != 9 }}"
    result = f"{check}[TOOL_RESULTS]{TEXT}[/TOOL_RESULTS]"
    template = chat(f"[INST]{TEXT}[/INST]", f"{TEXT}{calls}</s>", result, "")
    return Family(template, f"{MISTRAL} {special}", **more)


def without_calls(hint, special, **more):
    """It writes no calls, and only a hint shows their format."""
    message = "<|role|>{{ m.role }}<|text|>" + TEXT + "</s>"
    tools = "{% if tools %}{{ tools | tojson }}" + hint + "{% endif %}"
    template = chat(message, message, message, "<|role|>assistant<|text|>", tools)
    return Family(template, f"<|role|> <|text|> {special}", **more)


GEMMA_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{{ tools | tojson if tools }}"
)
HARMONY_TURN = (
    "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}"
    "{% if m.thinking or m.content %}<|start|>assistant<|channel|>analysis<|message|>"
    "{{ m.thinking or m.content }}<|end|>{% endif %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>" + ARGUMENTS + "<|call|>{% else %}"
    "<|start|>assistant<|channel|>final<|message|>" + TEXT + "<|end|>{% endif %}"
)
KIMI_CALL = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + ARGUMENTS
LLAMA_HEAD = "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"

FAMILIES = {
    "hermes": Family(
        chat_ml(PADDED + TEXT + each(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n")), **QWEN
    ),
    "qwen-xml": Family(
        chat_ml(
            PADDED
            + TEXT
            + each(
                "<tool_call>\n<function={{ f.name }}>\n"
                + pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
                + "</function>\n</tool_call>",
                "\n",
            )
        ),
        **QWEN,
    ),
    "glm-4.5": glm("\n"),
    "glm-4.7": glm(""),
    "minimax": Family(
        chat_ml(
            PADDED
            + TEXT
            + section(
                "<minimax:tool_call>\n",
                '<invoke name="{{ f.name }}">\n'
                + pairs('<parameter name="{{ k }}">{{ v }}</parameter>\n')
                + "</invoke>\n",
                "</minimax:tool_call>",
            )
        ),
        **QWEN | {"plain": f"{THINK} <minimax:tool_call> </minimax:tool_call>"},
    ),
    "deepseek-v3": deepseek(
        "function<!tool~sep!>{{ f.name }}\n```json\n" + ARGUMENTS + "\n```", "\n"
    ),
    "deepseek-v3.1": deepseek("{{ f.name }}<!tool~sep!>" + ARGUMENTS, ""),
    "kimi": Family(
        chat_ml(
            THOUGHT
            + TEXT
            + section(
                "<|tool_calls_section_begin|>",
                KIMI_CALL + "<|tool_call_end|>",
                "<|tool_calls_section_end|>",
            ),
            "## Return of {{ m.tool_call_id }}\n" + TEXT,
        ),
        CHAT_ML,
        f"{THINK} <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        "<|im_end|>",
    ),
    "gemma-4": Family(
        chat(
            "<|turn>{{ m.role }}\n" + TEXT + "<turn|>\n<|turn>model\n",
            "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
            + TEXT
            + each("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>"),
            "<|tool_response>" + TEXT + "<tool_response|>",
            "",
            GEMMA_VALUE,
        ),
        '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <tool_response|>',
        eos="<|tool_response> <turn|>",
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "harmony": Family(
        chat(
            "<|start|>{{ m.role }}<|message|>" + TEXT + "<|end|>",
            HARMONY_TURN,
            "{{ raise_exception('no call') if not last.name }}<|start|>functions.{{ last.name }}"
            " to=assistant<|channel|>commentary<|message|>" + TEXT + "<|end|>",
            "<|start|>assistant",
            "{% set last = namespace(name=none) %}Reasoning: {{ reasoning_effort }}"
            "{{ tools | tojson if tools }}",
        ),
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        eos="<|call|> <|return|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
    "mistral": mistral(
        each("[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS),
        "[ARGS] [CALL_ID] [THINK] [/THINK]",
        thought="[THINK]{}[/THINK]",
    ),
    "mistral-v11": mistral(
        each("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS), "[ARGS] [CALL_ID]"
    ),
    "mistral-v3": mistral(section("[TOOL_CALLS] [", OBJECT, "]", ", "), ""),
    "llama": Family(
        chat(
            f"{LLAMA_HEAD}{TEXT}<|eot_id|>",
            LLAMA_HEAD
            + "{{ raise_exception('One call at a time!') if m.tool_calls | length > 1 }}"
            + "{{ m.content if not m.tool_calls }}"
            + each(OBJECT.replace('"arguments"', '"parameters"'))
            + "<|eot_id|>",
            f"{LLAMA_HEAD}{TEXT}<|eot_id|>",
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        eos="<|eot_id|>",
    ),
    "granite-3": without_calls(
        "<|tool_call|>{# Write between <response></response> for each query. #}",
        "<|tool_call|>",
        answer="<response>{}</response>",
    ),
    "phi-4": without_calls("<|tool|><|/tool|>", "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>"),
    "nemotron": without_calls("<TOOLCALL>", ""),
    "olmo-3": without_calls("<functions><function_calls>", ""),
}
# These are real models' templates, by their file's name, with the format and the end of a turn.
REAL = {
    "HuggingFaceTB-SmolLM3-3B": ("hermes", "<|im_end|>"),
    "Kimi-K2-Thinking": ("kimi", "<|im_end|>"),
    "MiniMax-M2": ("minimax", "[e~["),
    "Qwen-Qwen3-0.6B": ("hermes", "<|im_end|>"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek-v3", wide("<!end~of~sentence!>")),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-v3.1", wide("<!end~of~sentence!>")),
    "gemma4_v10": ("gemma-4", "<|tool_response> <turn|>"),
    "glm4_7": ("glm-4.7", GLM["eos"]),
    "glm4moe": ("glm-4.5", GLM["eos"]),
    "gptoss": ("harmony", "<|call|> <|return|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "</s>"),
    "nemotron_3_nano": ("qwen-xml", "<|im_end|>"),
    "olmo3_think": ("olmo-3", "<|im_end|>"),
    "phi4_mini_reasoning": ("phi-4", "<|end|>"),
    "qwen3_5_think": ("qwen-xml", "<|im_end|>"),
    "qwen3_8_v2": ("qwen-xml", "<|im_end|>"),
    "qwen3_coder": ("qwen-xml", "<|im_end|>"),
    "qwen3_thinking_2507": ("hermes", "<|im_end|>"),
}


def templates():
    """Every family, and the real templates in the folder REASONING_CORE_TEST_TEMPLATES."""
    found = {name: (name, family) for name, family in FAMILIES.items()}
    folder = os.environ.get("REASONING_CORE_TEST_TEMPLATES")
    for path in sorted(Path(folder).glob("*.jinja")) if folder else ():
        if path.stem not in REAL:
            continue
        name, eos = REAL[path.stem]
        found[path.stem] = (
            name,
            dataclasses.replace(FAMILIES[name], template=path.read_text(), eos=eos),
        )
    return found


def calls_of(output):
    return [(call.name, call.arguments) for call in output.tool_calls]


def written(name, calls):
    """The calls, each a name and its arguments, as a model of that format writes them."""
    from reasoning_core._tools.format import known_formats

    return known_formats()[name].syntax.write([rc.ToolCall("", *call) for call in calls])
