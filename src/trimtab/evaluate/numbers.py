"""Reads the number that an answer ends on, as people write numbers, and compares two.

math-verify compares LaTeX formulas. It is not given prose, where it reads `1e-3` as 1 and `3.5 million` as 3.5.
"""

import re
import threading
import unicodedata
from fractions import Fraction
from typing import NamedTuple

FORMULA_SECONDS = 5
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # as powers of ten
SUFFIXES = {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9}
MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
CLOCK = r"(?: \d+(?::\d+)+ (?:[ ]?(?i:[ap]\.?m)\b)? | \d{1,2} [ ]?(?i:[ap]\.?m)\b )"
MOMENT = rf"""(?:
    \d{{4}}-\d\d-\d\d (?:[T ]{CLOCK})? | \d{{1,4}}/\d{{1,2}}/\d{{1,4}} | \d{{1,2}}[.-]\d{{1,2}}[.-]\d{{4}} | {CLOCK}
  | (?: {MONTH}[ ]\d{{1,2}}(?:st|nd|rd|th)?,? | (?:\d{{1,2}}(?:st|nd|rd|th)?[ ])?{MONTH} ) [ ]\d{{4}}
)"""

DIGITS = r"""(?:
    0,\d{1,99}
  | \d{1,3} (?:,\d{2,3}){0,9} ,\d{3} (?!\d) (?:\.\d{1,99})?  # 1,234.5, and India's 1,23,456
  | \d{1,3} (?:[ '’]\d{3}){1,9} (?!\d) (?:[.,]\d{1,99})?  # 1 234,5
  | \d{1,3} (?: (?:\.\d{3}){1,9} ,\d{1,99} | (?:\.\d{3}){2,9} (?!\d) )  # 1.234,5 and 1.234.567
  | (?<!\d,) \d{1,99} ,\d{1,2} (?!\d|,\d)  # 3,5, unless it is a part of a list
  | \d{1,999} (?:\.\d{1,99})?
  | (?<![\w.]) \.\d{1,99}
)"""  # noqa: RUF001 (Swiss numbers have that apostrophe)
QUANTITY = re.compile(
    rf"""(?<![A-Za-z\d^]) (?<!\^-) (?:  # a digit in a unit or a name, as in cm2, is no number
        (?P<moment> {MOMENT} )
      | (?P<sign> (?<![A-Za-z\d)]) - [$€£]? )?  # after a word or a number it is a hyphen
        (?: (?P<whole> \d{{1,99}}) [ ] (?= \d{{1,2}}/\d ) )?
        (?P<digits> {DIGITS} )
        (?: [ ]?/[ ]? (?P<divisor> \d{{1,99}} (?:\.\d{{1,99}})? )
          | (?: [eE] | [ ]?[x*\N{{MULTIPLICATION SIGN}}][ ]?10\^ ) (?P<exponent> [-+]?\d{{1,3}} )
          | \^ (?P<power> -?\d{{1,3}} )
        )?
        (?: [ ] (?P<scale> (?i:{"|".join(SCALES)}) ) \b | (?P<suffix> {"|".join(SUFFIXES)} ) \b )?
    )""",
    re.VERBOSE,
)
SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
# What LaTeX writes for plain numbers, and how to write it plainly.
PLAINER = (
    (r"\{,\}", ","),
    (r"\\[,; ]", " "),
    (r"\\!|\^\{?\\circ\}?", ""),
    (r"\\([$%])", r"\1"),
    (r"\\(?:times|cdot)", "*"),
    (r"\^\{(-?\d+)\}", r"^\1"),
    (r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r" \1"),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}", r"\1/\2"),
    (r"\\[dt]?frac(\d)(\d)", r"\1/\2"),
    (r"[^\S\n]+", " "),
)
SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{FRACTION SLASH}": "/"})
UNIT = re.compile(r"[%°]?(?: [A-Za-z /.]*(?:\^-?\d)?)? *")
PROSE_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}")


class Formula(NamedTuple):
    latex: str


Number = Fraction | str | Formula  # a string is a date or a time


def last_number(text: str) -> Number | None:
    """Return what the last `\\boxed{}` holds, or else the number after `####`, or else the last one."""
    boxed = last_boxed(text)
    if boxed is not None:
        return _formula_or_number(boxed)
    if "\\" in text and not PROSE_WORD.search(text):
        return _formula_or_number(text.strip(" $\n"))
    marked = re.search(r"#### *(\S[^\n]*)\s*\Z", text)
    found = list(QUANTITY.finditer(_plain(marked[1]))) if marked else []
    found = found[:1] or list(QUANTITY.finditer(_plain(text)))
    return _value(found[-1]) if found else None


def is_plainly_number(text: str) -> bool:
    """Say whether a reference is a number alone, or marks its result as GSM8K and MATH do."""
    if last_boxed(text) is not None:
        return True
    return bool(QUANTITY.fullmatch(_plain(text.rpartition("####")[2]).strip(" \n$€£%.")))


def same_number(given: Number, wanted: Number) -> bool:
    if given == wanted:
        return True
    if not (isinstance(given, Formula) or isinstance(wanted, Formula)):
        return False
    from math_verify import parse, verify  # slow to import

    seconds = FORMULA_SECONDS if threading.current_thread() is threading.main_thread() else None  # it is a signal
    formulas = [number.latex if isinstance(number, Formula) else str(number) for number in (wanted, given)]
    parsed = [parse(f"\\boxed{{{formula}}}", parsing_timeout=seconds) for formula in formulas]
    return bool(verify(*parsed, timeout_seconds=seconds))


def last_boxed(text: str) -> str | None:
    _, opening, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if opening else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:place]
    return None


def _formula_or_number(latex: str) -> Number | None:
    plain = re.sub(r"^ *\w+ *=", "", _plain(latex))
    found = QUANTITY.search(plain)
    if found and re.fullmatch(r"[ $€£]*", plain[: found.start()]) and UNIT.fullmatch(plain[found.end() :]):
        return _value(found)
    return Formula(latex.strip()) if latex.strip() else None


def _plain(text: str) -> str:
    text = SUPERSCRIPT.sub(r"^\g<0>", text)
    text = VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(SIGNS)
    for pattern, plainer in PLAINER:
        text = re.sub(pattern, plainer, text)
    return text


def _value(found: re.Match[str]) -> Number:
    if found["moment"]:
        return re.sub(r"\b0+(?=\d)| (?=[ap]\.?m$)|\.(?=m$)", "", found["moment"].lower())
    value = _decimal(found["digits"])
    try:
        value = value / Fraction(found["divisor"] or 1)
        value = value ** int(found["power"] or 1)
    except ZeroDivisionError:
        return found[0]
    value += int(found["whole"] or 0)
    scale = SCALES[found["scale"].lower()] if found["scale"] else SUFFIXES.get(found["suffix"], 0)
    value *= Fraction(10) ** (int(found["exponent"] or 0) + scale)
    return -value if found["sign"] else value


def _decimal(digits: str) -> Fraction:
    """Read digits whose groups and decimals are marked in any of the ways that `DIGITS` takes."""
    is_english = re.fullmatch(r"[1-9]\d*(,\d+)*,\d{3}(\.\d+)?", digits)
    if is_english:
        digits = digits.replace(",", "")
    elif "," in digits or digits.count(".") > 1:
        digits = digits.replace(".", "").replace(",", ".")
    return Fraction(re.sub(r"[^\d.]", "", digits))
