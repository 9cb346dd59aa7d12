"""Tiny random models that see, with their image processors' settings and their tokens for images."""

import base64
import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests.support.tiny import GEMMA_4, K_AS_V, MODELS, SIGLIP, VISION, change_json, save_model

NORMALIZED = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
QWEN = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
QWEN |= {"size": {"shortest_edge": 1024, "longest_edge": 9216}}
GEMMA_4_TOWER = VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
GEMMA_4_TOWER |= {"patch_size": 4, "position_embedding_size": 64, "standardize": True, "use_clipped_linears": True}
UNIFIED_TOWER = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 64, "patch_size": 2}
QWEN_TOKENS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
QWEN_TOKENS |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
GEMMA_4_TOKENS = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
GEMMA_4_IMAGES = {"patch_size": 4, "max_soft_tokens": 70, "image_processor_type": "Gemma4ImageProcessor"}
# For each: what its config has besides, its image processor, its tokens, and what its template writes for an image.
SEEING = {
    "idefics3": (
        {},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 16}}
        | {"max_image_size": {"longest_edge": 16}, "image_seq_len": 4},
        {"image_token_id": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"},
        "<image>",
    ),
    "qwen3_vl": ({}, QWEN, QWEN_TOKENS, QWEN_IMAGE),
    "qwen3_5": ({}, QWEN, QWEN_TOKENS, QWEN_IMAGE),
    "gemma3": (
        {"vision_config": SIGLIP},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}, "image_seq_length": 4},
        {"image_token_index": "<image_soft_token>", "boi_token_index": "<start_of_image>"}
        | {"eoi_token_index": "<end_of_image>"},
        "<start_of_image>",
    ),
    "mistral3": (
        {"vision_config": MODELS["mistral3"]["vision_config"] | {"num_hidden_layers": 3}},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 24}, "patch_size": 4},
        {"image_token_index": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"},
        "[IMG]",
    ),
    "gemma4": ({"vision_config": GEMMA_4_TOWER}, GEMMA_4_IMAGES, GEMMA_4_TOKENS, "<|image|>"),
    "gemma4_unified": (
        {"text_config": GEMMA_4 | K_AS_V, "vision_config": UNIFIED_TOWER},
        GEMMA_4_IMAGES | {"patch_size": 2, "image_processor_type": "Gemma4UnifiedImageProcessor"},
        GEMMA_4_TOKENS,
        "<|image|>",
    ),
}


def picture(seed, size=(70, 40)):
    """Return a PNG's bytes."""
    saved = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)).save(saved, "PNG")
    return saved.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def image_chat(images, question, answer):
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    asked = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
    return {"messages": [asked, {"role": "assistant", "content": answer}]}


def save_seeing(name, folder):
    outer, processor, tokens, image = SEEING[name]
    save_model(name, folder, settings=MODELS[name] | outer)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    change_json(folder, {key: tokenizer.token_to_id(text) for key, text in tokens.items() if "_token_" in key})
    (folder / "preprocessor_config.json").write_text(json.dumps(NORMALIZED | processor))
    parts = f"{{% for part in m.content %}}{{{{ part.text if part.type == 'text' else '{image}' }}}}{{% endfor %}}"
    content = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("{{ m.content }}", content))
    return folder
