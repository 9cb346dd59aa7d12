"""Reads which of the lettered options, A to J, an answer picks."""

import re

LETTER = r"\(?(?!I [a-z]|I')[A-J]\b\)?"
LETTERS = rf"{LETTER}(?:(?:[,;] ?(?:and )?| and | or | & |/)(?:(?i:option) )?{LETTER}){{0,9}}"
STATED = rf"\W{{0,9}}(?i:is|are|would be|:)\W{{0,9}}(?i:options?\W{{0,9}})?({LETTERS}|[a-j](?=[).]|$))"
# The ways to name options, the most explicit first. The last match of the first way that is used counts.
EXPLICIT_WAYS = (
    rf"(?i:answers?|(?:correct|right|best) (?:options?|choices?)){STATED}",
    rf"\\boxed\W{{0,9}}(?:text\W{{0,9}})?({LETTERS})",
    rf"(?i:option|choice){STATED}",
    rf"(?m)^\W{{0,9}}({LETTERS})\W{{0,9}}\Z",
)
OTHER_WAYS = (
    rf"\A\W{{0,9}}({LETTERS}|[a-j])(?:(?<=\))|[).:\]*\n](?!\w\.)| - | is\b|\Z)",
    rf"\b({LETTERS}) (?:is|are) (?:the )?(?:correct|right|best)\b",
    rf"(?i:option)s?\W{{0,9}}({LETTERS})|((?=\([A-J]\)){LETTERS})",
    rf"\b(?!A [a-z])({LETTERS})",  # any capital but the article and the pronoun
)
REJECTED = (
    rf"(?:(?i:option)s? )?(?<!\w)(?:{LETTER} is|{LETTERS} are) (?:wrong|incorrect|not\b)|\bnot (?:option )?{LETTERS}"
)
LABEL = r"(?<!\w)\(?([A-J])[).:]\** +(?=\S)"  # of an option in a list


def chosen_letters(text: str) -> str | None:
    """Return the letters that are picked, in order, like "B" or "AC". Listing the options picks none."""
    text = re.sub(REJECTED, "", text, flags=re.ASCII)
    unlisted = _without_listed_labels(text)
    for pattern in EXPLICIT_WAYS + OTHER_WAYS if unlisted == text else EXPLICIT_WAYS:
        found = list(re.finditer(pattern, unlisted.strip(), re.ASCII))
        if found:
            letters = re.findall(r"\b[A-Ja-j]\b", "".join(found[-1].groups("")))
            return "".join(sorted({letter.upper() for letter in letters}))
    return None


def is_plainly_choice(text: str) -> bool:
    return bool(re.fullmatch(rf"{LETTERS}\.?", text.strip()))


def _without_listed_labels(text: str) -> str:
    """Take out the labels that run A, B and so on, as in a list of the options."""
    labels = list(re.finditer(LABEL, text, re.ASCII))
    runs = re.finditer("AB(?:C(?:D(?:EF?G?H?I?J?)?)?)?", "".join(label[1] for label in labels))
    listed = {labels[place].start() for run in runs for place in range(*run.span())}
    return re.sub(LABEL, lambda label: "item " if label.start() in listed else label[0], text, flags=re.ASCII)
