"""The names of the fields that make up a record."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from trimtab.data.multiple_choice import is_option_name

CHATS = ("messages", "conversations", "conversation")
PAIRS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("question", "answerkey"),
    ("instruction", "output"),
    ("instruction", "response"),
)
REQUESTS = ("request", "request_body")  # in a log of calls to an API
RESPONSES = ("response", "response_body")
SHAPES = (*((name,) for name in CHATS), *PAIRS, ("text",), ("record",))
CALLS = tuple((request, response) for request in REQUESTS for response in RESPONSES)
PROMPTS = ("prompt", "question", "instruction")
SYSTEMS = ("system", "system_prompt", "systemprompt", "system prompt", "system_message", "system_instruction")
CONTEXTS = ("context", "passage")
# A record that has one of these, and does not hold its text, gets a note.
PROMPT_LIKE = (
    *PROMPTS,
    *SYSTEMS,
    *CONTEXTS,
    *("input", "instructions", "contexts", "document", "documents", "article", "background", "examples"),
    *("choices", "options", "hint", "image", "images"),
)
# What is read beside a shape.
EXTRAS: tuple[str, ...] = (*PROMPT_LIKE, *RESPONSES, "tools", "functions", "history", "domain", "split")
EXTRAS += ("model", "status", "status_code", "model_parameters", "optional_params", "body")
LONE_PROMPT = 0.5  # what a prompt with no answer counts for among known names, so that any whole shape comes first


class Columns(NamedTuple):
    """The fields that the user named: one with a text or a chat, or those with the prompt and the answer."""

    text: str | None = None
    prompt: str | None = None
    answer: str | None = None

    @property
    def shapes(self) -> Sequence[tuple[str, ...]]:
        if self.text:
            return [(plain(self.text),)]
        if not (self.prompt or self.answer):
            return (*SHAPES, *CALLS)
        prompts = [self.prompt] if self.prompt else PROMPTS
        return [(plain(prompt), *answer) for answer in self.answers or [()] for prompt in prompts]

    @property
    def answers(self) -> list[tuple[str, ...]]:
        """Return the ways to read `answer`: as one name, and else as several with commas between them."""
        if not self.answer:
            return []
        return list(dict.fromkeys([(plain(self.answer),), tuple(map(plain, self.answer.split(",")))]))

    def uses(self, name: str) -> bool:
        """Return whether a field of this name can be a part of a record."""
        return is_option_name(plain(name)) or any(plain(name) in names for names in (*self.shapes, *SHAPES, EXTRAS))

    @property
    def cure(self) -> str:
        """Return what to tell the user when a record lacks these fields."""
        if self.text and "," in self.text:
            prompt, answer = map(str.strip, self.text.split(",", 1))
            return f"--field takes one name; for two, give --prompt-field {prompt} --answer-field {answer}."
        flags = zip(("--field", "--prompt-field", "--answer-field"), self, strict=True)
        named = " and ".join(f"{flag} {name!r}" for flag, name in flags if name)
        if named:
            return f"with {named}, name only what is there."
        return (
            "name the columns with --prompt-field and --answer-field, or one of text with --field; "
            "or call them text, messages, or prompt and response."
        )


ANY_COLUMNS = Columns()


def known_names(names: Collection[str], columns: Columns) -> float:
    """Return how many of the names make up a record's shape, or 0 if they make none."""
    present = set(map(plain, names))
    alone = LONE_PROMPT if columns == ANY_COLUMNS and present.intersection(PROMPTS) else 0
    return max((len(shape) for shape in columns.shapes if present.issuperset(shape)), default=alone)


def plain(name: str) -> str:
    return name.strip().lower()
