"""A GGUF's Modelfile, in a real Ollama that does not run the file's own template."""

from datetime import date

import pytest

from tests.support.ggufs import rewrite
from tests.support.ollama import PROGRAM, serve_ollama
from tests.support.oracles import require
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.ollama.modelfile import modelfile
from trimtab.text.gguf_tokenizer import GgufTokenizer

pytestmark = pytest.mark.xdist_group("ollama")

CALLING = """{%- set has_system = messages[0].role == 'system' %}
{%- if tools or has_system %}<|turn|>system
{{ messages[0].content if has_system else 'Help.' }}
{%- if tools %} Tools:{% for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %} End.{% endif %}<|end|>
{% endif %}
{%- for m in messages if m.role != 'system' %}<|turn|>{{ m.role }}
{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": """
CALLING += """{{ call.function.arguments | tojson }}}</tool_call>{% endfor %}<|end|>
{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% endif %}"""
PROPERTIES = {"city": {"type": "string", "description": "Which."}, "day": {"type": "string", "enum": ["a", "b"]}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": 'Says "a, b": é', "parameters": schema}}
    for name, schema in (("weather", SCHEMA | {"required": ["city"]}), ("time", SCHEMA))
]
SYSTEM = {"role": "system", "content": "Be {{ brief }}."}
QUESTION = {"role": "user", "content": "the river"}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALLED = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "cold"}]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    require(PROGRAM)
    with serve_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def with_template(file, out, template):
    return read_gguf(rewrite(file, out, {"tokenizer.chat_template": template}))


def test_an_export_is_created_from_its_modelfile_and_answers(exported, ollama):
    file = exported("llama", "q8_0")
    ollama.create("plain", file.with_suffix(".Modelfile"))
    chat = [SYSTEM, QUESTION, {"role": "assistant", "content": "a lamp"}, QUESTION]
    reply = ollama.chat("plain", chat, {"num_predict": 4})
    assert reply["prompt_eval_count"] == len(GgufTokenizer(read_gguf(file)).encode_prompt(chat))
    assert reply["eval_count"] == 4
    assert "<|end|>" in ollama.post("/api/show", model="plain")["parameters"]


def test_ollama_writes_the_prompts_that_the_files_template_does(roomy, ollama, tmp_path):
    file = with_template(roomy, tmp_path / "a model.gguf", CALLING)
    text, needs = modelfile(file, None, None)
    (tmp_path / "Modelfile").write_text(text)
    ollama.create("calling", tmp_path / "Modelfile")
    assert needs is None
    assert "tools" in ollama.post("/api/show", model="calling")["capabilities"]
    template = GgufTokenizer(file).template
    for chat in ([QUESTION], [SYSTEM, QUESTION]):
        for turns, tools in ((chat, None), (chat, TOOLS), (chat + CALLED, TOOLS)):
            expected = template.render(turns, tools, as_prompt=True, day=date.today())
            assert ollama.prompt("calling", turns, tools=tools) == expected


def test_a_template_that_go_cannot_follow_names_the_version_that_runs_it(roomy, tmp_path):
    numbering = "{% for m in messages %}{{ loop.revindex }}. {{ m.content | upper }}{% endfor %}"
    text, needs = modelfile(with_template(roomy, tmp_path / "m.gguf", numbering), "mmproj-m.gguf", None)
    assert needs == "Ollama 0.30 or later is needed for this model's chat template."
    assert text.splitlines()[:3] == [f"# {needs}", "FROM ./m.gguf", "FROM ./mmproj-m.gguf"]
    assert "TEMPLATE" not in text
