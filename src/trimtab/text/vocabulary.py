"""What answering a request needs of a tokenizer, be it a GGUF's or a checkpoint's."""

from trimtab.text.chat import BaseTokenizer

Vocabulary = BaseTokenizer
