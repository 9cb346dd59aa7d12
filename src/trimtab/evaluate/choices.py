"""Reads which of the lettered options, A to J, an answer picks."""

import re

LETTERS = r"\(?[A-J]\b\)?(?:(?:, ?(?:and )?| and | or | & |/)(?:(?i:option) )?\(?(?!I [a-z]|I')[A-J]\b\)?)*"
# The ways to name options, the most explicit first. The last match of the first way that is used counts.
WAYS = (
    r"(?i:answer|option|choice)s?\W*(?i:is|are|would be|:)\W*(?i:options?\W*)?"
    rf"(?!I [a-z]|I')({LETTERS}|[a-j](?=[).]|$))",
    rf"\\boxed\W*(?:text\W*)?({LETTERS})",
    rf"(?<!\w)({LETTERS}) (?:is|are) (?:the )?(?:correct|right|best)\b",
    rf"\A\W*({LETTERS}|[a-j])(?:(?<=\))|[).:\]*\n](?!\w\.)| - | is\b|\Z)",
    rf"(?i:option)s?\W*({LETTERS})|((?=\([A-J]\)){LETTERS})",
    rf"\b(?!A [a-z]|I [a-z]|I')({LETTERS})",  # any capital but the article and the pronoun
)
REJECTED = re.compile(
    rf"(?:(?i:option)s? )?(?<!\w){LETTERS} (?:is|are) (?:wrong|incorrect|not\b)|\bnot (?:(?i:option) )?{LETTERS}"
)
# The options themselves, from A on: each starts a line, or they follow each other on one.
LISTED_ITEM = r"[(*]*{}[).:]\** +[^\n]{{1,500}}?"
LISTING = re.compile(
    rf"(?<!\w){LISTED_ITEM.format('A')}\s+{LISTED_ITEM.format('B')}(?:\s+{LISTED_ITEM.format('[C-J]')})*(?=\n|\Z)"
)


def chosen_letters(text: str) -> str | None:
    """Return the letters that are picked, in order, like "B" or "AC". Listing the options picks none."""
    text = text.strip()
    for pattern in WAYS[:3]:
        if letters := _last_match(pattern, text):
            return letters
    text = REJECTED.sub("", LISTING.sub("", text)).strip()
    for pattern in WAYS[3:]:
        if letters := _last_match(pattern, text):
            return letters
    return None


def is_plainly_choice(text: str) -> bool:
    return bool(re.fullmatch(rf"{LETTERS}\.?", text.strip()))


def _last_match(pattern: str, text: str) -> str | None:
    found = list(re.finditer(pattern, text))
    if not found:
        return None
    named = "".join(found[-1].groups(""))
    return "".join(sorted({letter.upper() for letter in re.findall(r"\b[A-Ja-j]\b", named)}))
