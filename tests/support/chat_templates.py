"""A small chat template for each way that the engine's families write thoughts and calls."""

from dataclasses import replace
from typing import NamedTuple

from trimtab.text.conventions import KEY, TEMPLATE, Kind
from trimtab.text.gguf_tokenizer import GgufTokenizer

SPARE = 310  # the first of a tiny model's ten spare rows


class Family(NamedTuple):
    calls: str  # renders `calls`, each with a `name` and `arguments`
    markers: str = ""  # its control tokens
    thought: str = ""  # renders `thought`
    prompt: str = ""  # ends the generation prompt
    answer: str = "{{ m.content }}"

    @property
    def template(self):
        return (
            "{% macro gemma(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
            "{% for k, w in v.items() %}{{ k }}:{{ gemma(w) }}{{ ',' * (not loop.last) }}{% endfor %}}"
            "{% elif v is sequence %}[{% for w in v %}{{ gemma(w) }}{{ ',' * (not loop.last) }}{% endfor %}]"
            "{% else %}{{ v | tojson if v is boolean else v }}{% endif %}{% endmacro %}"
            "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
            "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}"
            "{% set calls = (m.tool_calls or []) | map(attribute='function') | list %}"
            f"{self.thought}{self.answer}{{% if calls %}}{self.calls}{{% endif %}}"
            "{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}"
            f"{{% if add_generation_prompt %}}<|turn|>assistant:{self.prompt}{{% endif %}}"
        )

    def metadata(self, file):
        """Return the keys that give a tiny model's GGUF this template, and its markers as control tokens."""
        tokens, kinds = (list(file.metadata[KEY + key]) for key in ("tokens", "token_type"))
        for number, marker in enumerate(self.markers.split(), SPARE):
            tokens[number] = marker
            kinds[number] = int(Kind.CONTROL)
        if "<|end|>" in self.markers:  # which is then no end token, though it was the tiny model's
            tokens[0] = "<|return|>"
        return {KEY + "tokens": tokens, KEY + "token_type": list(map(int, kinds)), TEMPLATE: self.template}

    def tokenizer(self, file):
        return GgufTokenizer(replace(file, metadata=file.metadata | self.metadata(file)))


def each(call, between=""):
    return f"{{% for c in calls %}}{call}{{{{ '{between}' * (not loop.last) }}}}{{% endfor %}}"


def arguments(pair, between=""):
    return f"{{% for k, v in c.arguments.items() %}}{pair}{{{{ '{between}' * (not loop.last) }}}}{{% endfor %}}"


def thought(opening, closing, key="reasoning_content"):
    return f"{{% if m.{key} %}}{opening}{{{{ m.{key} }}}}{closing}{{% endif %}}"


def python(string):
    value = f"{{{{ {string} if v is string else v | tojson if v is mapping else v }}}}"
    calls = each("{{ c.name }}(" + arguments("{{ k }}=" + value, ", ") + ")", ", ")
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


THINK = thought("<think>\n", "\n</think>\n\n")
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
TAGS = "<tool_call> </tool_call> <think> </think>"
LFM2 = "<|tool_call_start|> <|tool_call_end|> <think> </think>"
PARAMETER = "<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n"
PAIR = "<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n"
CHANNEL = "<|channel|>{}<|message|>".format
NEXT = "<|end|><|start|>assistant"
DEEPSEEK = "<\uff5ctool▁{}\uff5c>".format

FAMILIES = {
    "qwen3": Family(each("\n<tool_call>\n{{ c | tojson }}\n</tool_call>"), TAGS, THINK, SWITCH),
    "qwen3.5": Family(
        each("\n<tool_call>\n<function={{ c.name }}>\n" + arguments(PARAMETER) + "</function>\n</tool_call>"),
        TAGS,
        THINK,
        "<think>\n{% if enable_thinking is false %}</think>{% endif %}",
    ),
    "llama3": Family(
        "<|python_tag|>" + each('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}', "; "),
        "<|python_tag|>",
    ),
    "granite3": Family(
        "<|tool_call|>{{ calls | tojson }}", "<|tool_call|>", "{# It writes <think> in plain tokens. #}"
    ),
    "phi4": Family("<|tool_call|>{{ calls | tojson }}<|/tool_call|>", "<|tool_call|> <|/tool_call|>"),
    "mistral": Family("[TOOL_CALLS] {{ calls | tojson }}", "[TOOL_CALLS]"),
    "ministral3": Family(
        each("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"), "[TOOL_CALLS] [ARGS] [THINK] [/THINK]"
    ),
    "glm": Family(
        each("\n<tool_call>{{ c.name }}\n" + arguments(PAIR) + "</tool_call>"),
        TAGS + " <arg_key> </arg_key> <arg_value> </arg_value>",
        THINK,
    ),
    "lfm2": Family(python("v | tojson"), LFM2),
    "lfm2.5": Family(python('"\'" + v + "\'"'), LFM2, thought("<think>", "</think>", "thinking")),
    "gemma4": Family(
        each("<|tool_call>call:{{ c.name }}{{ gemma(c.arguments) }}<tool_call|>") + "{{ m.content }}",
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        thought("<|channel>thought\n", "\n<channel|>"),
        answer="{{ '' if calls else m.content }}",
    ),
    "r1": Family(
        DEEPSEEK("calls▁begin")
        + each(
            DEEPSEEK("call▁begin")
            + "function"
            + DEEPSEEK("sep")
            + "{{ c.name }}\n```json\n{{ c.arguments | tojson }}\n```"
            + DEEPSEEK("call▁end")
        )
        + DEEPSEEK("calls▁end"),
        " ".join(map(DEEPSEEK, ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"))),
        prompt="<think>",
    ),
    "gpt-oss": Family(
        each(" to=functions.{{ c.name }}" + CHANNEL("commentary json") + "{{ c.arguments | tojson }}", NEXT),
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>",
        thought(CHANNEL("analysis"), NEXT, "thinking"),
        answer="{% if not calls %}" + CHANNEL("final") + "{{ m.content }}{% endif %}",
    ),
}
