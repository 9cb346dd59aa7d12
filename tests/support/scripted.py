"""Makes the engine's greedy answers whatever a test needs, since random weights solve nothing."""

from trimtab.engine.predictor import EngineGenerator
from trimtab.text.gguf_tokenizer import GgufTokenizer


def script_answers(monkeypatch, reply):
    """`reply(prompt, is_original)` gives each answer's text. The original is the file that is not in Q4_0."""

    def generate(self, prompts):
        tokenizer = GgufTokenizer(self._model.file)
        for prompt in prompts:
            text = reply(tokenizer.decode(prompt.ids), "Q4_0" not in self._model.types)
            yield prompt, tokenizer.encode_piece(text), True

    monkeypatch.setattr(EngineGenerator, "generate", generate)
