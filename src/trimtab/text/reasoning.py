"""Takes a model's reasoning out of its answer."""

# What opens and what closes the reasoning, in each family's chat format.
MARKERS = (
    ("<think>", "</think>"),  # DeepSeek R1, Qwen3, SmolLM3, GLM, Granite 3.3
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),  # Magistral
    ("<|channel|>analysis", "<|channel|>final<|message|>"),  # gpt-oss
    ("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)


def without_reasoning(answer: str, prompt: str = "") -> str:
    """Return what follows the reasoning, which the rendered `prompt` may have opened, or "" if it never ends."""
    for opening, closing in MARKERS:
        if closing in answer:
            answer = answer.rpartition(closing)[2]
        elif prompt.rstrip().endswith(opening):
            return ""
        answer = answer.partition(opening)[0]
    return answer.strip().removeprefix("<response>").removesuffix("</response>").strip()
