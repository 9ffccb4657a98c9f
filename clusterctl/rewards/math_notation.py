"""The patterns in which people and models write numbers, formulas and units."""

import re

CURRENCY = r"\\?[$€£¥₹] ?"
# Between groups of three digits.
SEPARATOR = r"(?:,\\!|\{,\}|\\,|[,\u00a0\u2009\u202f])"
NUMBER = rf"(?:[1-9]\d{{0,2}}(?:{SEPARATOR}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# LaTeX between delimiters: $$...$$, $...$, \(...\) or \[...\].
FORMULA = (
    r"\$\$[^$]+\$\$|(?<![\\\w])\$(?!\s)(?:\\\$|[^$\n])*?[^\s$=+*/(\\-]\$(?!\d)"
    r"|(?<!\\)\\\(.{1,500}?\\\)|(?<!\\)\\\[(?s:.{1,1000}?)\\\]"
)
# LaTeX's commands for plain text. Group 1 is the text.
TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"
DEGREES = r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree"
OPERATOR_WORDS = (
    r"times|plus|minus|(?:multiplied|divided) by|(?:raised )?to the(?: power(?: of)?)?|choose|mod(?:ulo)?"
)
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi|inf|infinity|mod"
FRACTIONS = r"thirds|(?:four|fif|six|seven|eigh|nin|ten)ths"
# An answer that does not commit to one value, such as "more than 5".
EVASION = re.compile(r"(?i)^(?:not|(?:less|more|greater|fewer) than)\b|\d (?:or (?:more|less)|and maybe)\b")
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # powers of ten

# The spellings of each unit. Units are not converted, and two different ones of these never match.
_UNITS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches,
    ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ton tonne,
    ml milliliter millilitre, l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week,
    month, yr year, am, pm, bc bce, ad ce, dollar usd, cent, deg degree, rad radian, north, south, east, west
"""


def _unit_of_each_spelling() -> dict[str, str]:
    """Returns a unit's first name for each of its spellings, plurals included."""
    units = {}
    for entry in _UNITS.split(","):
        names = entry.split()
        for name in names:
            units[name] = names[0]
            if len(name) > 1:
                units[f"{name}s"] = names[0]
    return units


UNITS = _unit_of_each_spelling()
_SHORT_WORDS = re.findall(r"\w+", "an as at be by do go he if in is it me my no of on or so to up us we")

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{DIVISION SIGN}": r"\div ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{UNION}": r"\cup ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≈": r"\approx ",
        "°": r"^\circ ",
        "²": "^2",
        "³": "^3",
        "`": "",
    }
)


def tidy(text: str) -> str:
    """Returns the text with one spelling for each symbol, and without Markdown's bold or special tokens."""
    text = text.translate(_SYMBOLS)
    text = re.sub(r"<\|\w+\|>|\\!\s*", "", text)  # special tokens, and LaTeX's negative space
    text = re.sub(r"√\s*(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<=[\w)])\*\*(?=\d|\()", "^", text)  # Python's power
    text = text.replace("**", "")
    text = re.sub(r"(?i)\bnegative (?=\$?\d)", "-", text)
    text = re.sub(rf"(?i)\b({'|'.join(SCALES)})s?\b", lambda scale: scale[1].lower(), text)
    text = re.sub(r"(?i)(?<![a-z\\])([ap])\. ?m\b\.?(?=( [A-Z])?)", r"\1m", text)  # a.m. and p.m.
    text = re.sub(r"(?<![\\\w$])\$([^$\n]+)\$(?! ?\d)", _without_padding, text)
    return text.strip()


def _without_padding(dollars: re.Match[str]) -> str:
    """Removes the spaces inside the dollar signs of `$ 2/7 $`, but not around words between two prices."""
    has_words = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", re.sub(TEXT, "", dollars[1]))
    return dollars[0] if has_words else f"${dollars[1].strip()}$"


def is_product(letters: str) -> bool:
    """Returns whether letters that follow a number are variables, as in `2 xy`, and no word or unit."""
    if letters in ("abc", "xyz"):
        return True
    if len(letters) != 2 or not letters.isascii():
        return False
    return letters.lower() not in UNITS and letters.lower() not in _SHORT_WORDS
