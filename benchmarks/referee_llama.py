"""The referee's side in llama.cpp, through llama-cpp-python's C interface."""

import math
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import llama_cpp as llama
import numpy as np
import torch

SLOTS = 25  # answers that are decoded together
SLOT_TOKENS = 768
ANSWER_TOKENS = 384
LEAST_LOG_PROB = math.log(1e-9)  # which a token gets that a trimmed vocabulary lacks


class Input(NamedTuple):
    token: int
    position: int
    slot: int


@dataclass
class Answer:
    prompt: list[int]
    ids: list[int] = field(default_factory=list)


class Gguf:
    def __init__(self, path, tokenizer, vocabulary, threads):
        """`tokenizer` and the size of the `vocabulary` are the original's."""
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._model = llama.Llama(str(path), n_ctx=32, verbose=False)
        self._vocab = llama.llama_model_get_vocab(self._model.model)
        original_ids = tokenizer.get_vocab()
        self._own_ids = {}  # by the original's
        for own_id in range(self._model.n_vocab()):
            text = llama.llama_vocab_get_text(self._vocab, own_id).decode()
            if text in original_ids:
                self._own_ids[original_ids[text]] = own_id

        settings = llama.llama_context_default_params()
        settings.n_ctx = SLOTS * SLOT_TOKENS
        settings.n_seq_max = SLOTS
        settings.n_batch = SLOT_TOKENS
        settings.n_threads = threads
        settings.n_threads_batch = threads
        self._context = llama.llama_init_from_model(self._model.model, settings)
        self._batch = llama.llama_batch_init(SLOT_TOKENS, 0, 1)
        weakref.finalize(self, llama.llama_free, self._context)

    def log_probs(self, sequence):
        """Return [scored tokens, the original's vocabulary]. A token that the file lacks is read in pieces."""
        ids = []
        ends = []  # of each of the original's tokens
        for token in sequence.ids[:-1]:
            if token in self._own_ids:
                ids.append(self._own_ids[token])
            else:
                ids += self._model.tokenize(self._tokenizer.decode([token]).encode(), add_bos=False)
            ends.append(len(ids) - 1)
        own = self._prefill(ids, 0, ends[sequence.context - 1 :]).log_softmax(-1)
        log_probs = torch.full((len(own), self._vocabulary), LEAST_LOG_PROB)
        log_probs[:, list(self._own_ids)] = own[:, list(self._own_ids.values())]
        return log_probs.clamp(min=LEAST_LOG_PROB)

    def answer(self, prompts):
        """Decode greedily. A slot takes the next prompt as soon as its answer ends."""
        answers = [Answer(self._model.tokenize(prompt.encode(), add_bos=False, special=True)) for prompt in prompts]
        waiting = answers[::-1]
        by_slot = {}
        while waiting or by_slot:
            for slot in range(SLOTS):
                if waiting and slot not in by_slot:
                    answer = waiting.pop()
                    answer.ids.append(self._prefill(answer.prompt, slot, [len(answer.prompt) - 1]).argmax().item())
                    by_slot[slot] = answer
            by_slot = {slot: answer for slot, answer in sorted(by_slot.items()) if not self._has_ended(answer)}
            if by_slot:
                self._step(by_slot)
        return [self._model.detokenize(answer.ids).decode(errors="replace") for answer in answers]

    def _has_ended(self, answer):
        return len(answer.ids) == ANSWER_TOKENS or llama.llama_vocab_is_eog(self._vocab, answer.ids[-1])

    def _step(self, by_slot):
        inputs = []
        for slot, answer in by_slot.items():
            inputs.append(Input(answer.ids[-1], len(answer.prompt) + len(answer.ids) - 1, slot))
        for answer, logits in zip(by_slot.values(), self._logits(inputs, range(len(inputs))), strict=True):
            answer.ids.append(int(logits.numpy().argmax()))

    def _prefill(self, ids, slot, wanted):
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), slot, -1, -1)
        return self._logits([Input(token, position, slot) for position, token in enumerate(ids)], wanted)

    def _logits(self, inputs, wanted):
        batch = self._batch
        batch.n_tokens = len(inputs)
        for index, (token, position, slot) in enumerate(inputs):
            batch.token[index] = token
            batch.pos[index] = position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = slot
            batch.logits[index] = index in wanted
        if llama.llama_decode(self._context, batch):
            raise SystemExit("llama_decode failed.")
        rows = (llama.llama_get_logits_ith(self._context, index) for index in wanted)
        return torch.from_numpy(np.stack([np.ctypeslib.as_array(row, [self._model.n_vocab()]) for row in rows]))
