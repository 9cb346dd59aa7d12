"""Runs llama.cpp's own converter on several models, so that torch is imported once. It brings its own `gguf`.

PYTHONPATH=CONVERTER:CONVERTER/gguf-py python convert.py MODEL_FOLDER=OUT.gguf ...
"""

import sys
from pathlib import Path

import gguf
from conversion import get_model_class
from conversion.base import ModelBase, ModelType, TextModel, get_model_architecture


def convert(folder, out):
    sees = out.name.startswith("mmproj-")
    kind = ModelType.MMPROJ if sees else ModelType.TEXT
    hparams = ModelBase.load_hparams(folder, is_mistral_format=False)
    converter = get_model_class(get_model_architecture(hparams, kind), mmproj=sees)
    if getattr(converter, "supports_mtp_export", False):
        converter.no_mtp = not (folder / "has-draft-head").exists()
    if not (sees or (folder / "has-own-tokens").exists()):  # which some families' converters look for
        converter.set_vocab = TextModel.set_vocab
    converter(folder, gguf.LlamaFileType.MOSTLY_F16, out, eager=True).write()


TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"  # it knows only real tokenizers, by their hashes
for job in sys.argv[1:]:
    try:
        convert(*map(Path, job.split("=")))
    except Exception as error:
        print(job, repr(error))
