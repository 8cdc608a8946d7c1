"""Gives each number in a text one spelling, so that 12,500, 12 500 and "twelve thousand five hundred" are equal."""

import re
from decimal import Decimal

# A number in digits. A hyphen is its sign only at the start of a word: 1914-1918 and COVID-19 have no negative number.
NUMBER = (
    r"(?:(?<![a-z\d)%-])-)?(?:"
    r"\d{1,3}(?:[ ']\d{3})+(?!\d)(?:[.,]\d+)?"  # 12 500 and 12'500.
    r"|(?<![:/])\d\d?[:/]\d\d?(?![:/]?\d)"  # 10:30 and 1/2, but no date.
    r"|\d+(?:[.,]\d+)*(?:(?:st|nd|rd|th)\b)?"
    r"|(?<![^\s(=$-])\.\d+)"
)
_WITH_POINT = re.compile(r"-?(?:\d*|[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+)(?:\.\d+)?")  # 1,234.5, and India's 1,23,456.
_WITH_COMMA = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+)?")  # 1.234,5
_PLAIN = re.compile(r"-?\d{1,30}(?:\.\d+)?")
_LIKE_A_VERSION = ("10", "20")  # Python 3.10 is not Python 3.1, so these decimals keep their zero.

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINAL_WORDS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth fifteenth "
    "sixteenth seventeenth eighteenth nineteenth twentieth"
)
_MONTH_NAMES = "january february march april may june july august september october november december"
_SMALL = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_SMALL |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_SCALES = {"trillion": 10**12, "billion": 10**9, "million": 10**6, "thousand": 1000, "hundred": 100}
_ORDINALS = {word: value for value, word in enumerate(_ORDINAL_WORDS.split(), 1)}
_MONTHS = frozenset(_MONTH_NAMES.split())
_SIGNS = ("minus", "negative")
_BEFORE_THE_PRONOUN_ONE = ("no", "the", "this", "that", "which", "any", "each", "every")
_NOTABLE = frozenset([*_SMALL, *_SCALES, *_ORDINALS, *_MONTHS, "percent", "cent"])


def with_plain_numbers(terms: list[str]) -> list[str]:
    """Returns a text's case-folded terms, with each number as plain digits. It knows the number words of English.

    An ordinal becomes 3rd, "percent" becomes the sign %, and the day of a date comes before its month.
    """
    plain: list[str] = []
    done = 0
    # A term that starts with a digit or a sign sorts before the colon.
    for place in [place for place, term in enumerate(terms) if term < ":" or term in _NOTABLE]:
        if place >= done:
            plain += terms[done:place]
            done = _add_term(plain, terms, place)
    return plain + terms[done:]


def _add_term(plain: list[str], terms: list[str], place: int) -> int:
    """Adds to `plain` the number or other term that starts at `place`, and returns the place after it."""
    term, before = terms[place], plain[-1] if plain else ""
    if term in _MONTHS:
        if before == "of" and len(plain) > 1 and _day(plain[-2]):
            plain.pop()
        if plain and terms[place - 1] not in _ORDINALS and (day := _day(plain[-1])):
            plain[-1:] = [day, term]
        elif day := _day(_at(terms, place + 1)):
            plain += [day, term]
            return place + 2
        else:
            plain.append(term)
    elif term in _ORDINALS:
        tens = int(plain.pop()) if place and _SMALL.get(terms[place - 1], 0) >= 20 and before.isdecimal() else 0
        value = tens + _ORDINALS[term]
        plain.append(f"{value}{'th' if 10 < value < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(value % 10, 'th')}")
    elif term == "cent" and before == "per":
        plain[-1] = "%"
    elif term in ("percent", "cent"):
        plain.append("%" if term == "percent" else term)
    elif term == "one" and _is_a_pronoun(before, _at(terms, place + 1)):
        plain.append(term)
    else:
        number, end = _number_at(terms, place)
        follows_a_number = len(plain) > 1 and plain[-2][-1].isdigit()
        if before in _SIGNS and number[0].isdigit() and not follows_a_number:
            plain[-1] = f"-{number}"
        else:
            plain += number.split()
        return end
    return place + 1


def _is_a_pronoun(before: str, after: str) -> bool:
    return after not in _SCALES and (before in _BEFORE_THE_PRONOUN_ONE or after == "of")


def _number_at(terms: list[str], place: int) -> tuple[str, int]:
    """Returns the number that starts at `place` as plain digits, and the place after the number."""
    if terms[place] < ":":
        digits = _plain_digits(terms[place])
        if _at(terms, place + 1) not in _SCALES or not _PLAIN.fullmatch(digits):
            return digits, place + 1
        value, place = Decimal(digits), place + 1
    else:
        value, place = _below_hundred(terms, place) or (Decimal(1), place)
    value, place = _scaled(value, terms, place, 10**15)
    return f"{value.normalize():f}", place


def _scaled(value: Decimal, terms: list[str], place: int, limit: int) -> tuple[Decimal, int]:
    """Reads the words such as "thousand" that follow a number, if below `limit`, and the smaller parts after them."""
    last = 1
    while last < (scale := _SCALES.get(_at(terms, place), 0)) < limit:
        value, place, last = value * scale, place + 1, scale
        if rest := _below_hundred(terms, place + (_at(terms, place) == "and")):
            part, end = _scaled(rest[0], terms, rest[1], scale)
            if _SCALES.get(_at(terms, end)) != scale:  # "two hundred and three hundred" are two numbers.
                value, place = value + part, end
    return value, place


def _below_hundred(terms: list[str], place: int) -> tuple[Decimal, int] | None:
    if (value := _SMALL.get(_at(terms, place))) is None:
        return None
    units = _SMALL.get(_at(terms, place + 1), 0)
    return (Decimal(value + units), place + 2) if value >= 20 and 0 < units < 10 else (Decimal(value), place + 1)


def _plain_digits(term: str) -> str:
    """Returns a number in digits without group marks and needless zeros. A list such as 1,2,3 comes back as 1 2 3."""
    if term.isdigit() or not term[-1].isdigit():
        return term
    term = term.replace(" ", "").replace("'", "").removesuffix(":00")
    if _WITH_POINT.fullmatch(term):
        term = term.replace(",", "")
    elif _WITH_COMMA.fullmatch(term):
        term = term.replace(".", "").replace(",", ".")
    else:
        return term.replace(",", " ")
    whole, _, decimals = term.partition(".")
    decimals = decimals if decimals in _LIKE_A_VERSION else decimals.rstrip("0")
    whole += "0" if whole in ("", "-") else ""
    return f"{whole}.{decimals}" if decimals else whole


def _day(term: str) -> str:
    """Returns the day of a month that a term such as 4 or 4th can be, or else an empty text."""
    digits = term.rstrip("stndrh")
    return digits if digits.isdecimal() and len(digits) <= 2 and int(digits) <= 31 else ""


def _at(terms: list[str], place: int) -> str:
    return terms[place] if place < len(terms) else ""
