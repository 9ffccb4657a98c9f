"""How people and models write numbers, formulas and units."""

import re

CURRENCY = r"\\?[$€£¥₹] ?"
SEPARATOR = r"(?:,\\!|\{,\}|\\,|[,\u00a0\u2009\u202f])"
NUMBER = rf"(?:[1-9]\d{{0,2}}(?:{SEPARATOR}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
FORMULA = (
    r"\$\$[^$]+\$\$|(?<![\\\w])\$(?!\s)(?:\\\$|[^$\n])*?[^\s$=+*/(\\-]\$(?!\d)"
    r"|(?<!\\)\\\(.{1,500}?\\\)|(?<!\\)\\\[(?s:.{1,1000}?)\\\]"
)
TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"
DEGREES = r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree"
OPERATOR_WORDS = (
    r"times|plus|minus|(?:multiplied|divided) by|(?:raised )?to the(?: power(?: of)?)?|choose|mod(?:ulo)?"
)
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi|inf|infinity|mod"
FRACTIONS = r"thirds|(?:four|fif|six|seven|eigh|nin|ten)ths"
EVASION = re.compile(r"(?i)^(?:not|(?:less|more|greater|fewer) than)\b|\d (?:or (?:more|less)|and maybe)\b")
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

# The spellings of each unit. Units are not converted, and two different ones of these never match.
_UNITS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches,
    ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ton tonne,
    ml milliliter millilitre, l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week,
    month, yr year, am, pm, bc bce, ad ce, dollar usd, cent, deg degree, rad radian, north, south, east, west
"""
UNITS = {
    spelling: names[0]
    for names in map(str.split, _UNITS.split(","))
    for name in names
    for spelling in (name, name + "s" * (len(name) > 1))
}
_SHORT_WORDS = "an as at be by do go he if in is it me my no of on or so to up us we"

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
    """Give symbols one spelling, and remove Markdown's emphasis and a chat's special tokens."""
    text = re.sub(r"<\|\w+\|>|\\!\s*", "", text.translate(_SYMBOLS))
    text = re.sub(r"√\s*(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<=[\w)])\*\*(?=\d|\()", "^", text).replace("**", "")
    text = re.sub(r"(?i)\bnegative (?=\$?\d)", "-", text)
    text = re.sub(rf"(?i)\b({'|'.join(SCALES)})s?\b", lambda scale: scale[1].lower(), text)
    text = re.sub(r"(?i)(?<![a-z\\])([ap])\. ?m\b\.?(?=( [A-Z])?)", r"\1m", text)
    return re.sub(r"(?<![\\\w$])\$([^$\n]+)\$(?! ?\d)", _without_padding, text).strip()


def _without_padding(dollars: re.Match[str]) -> str:
    """`$ 2/7 $` is a formula, but the words between two prices are not."""
    has_words = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", re.sub(TEXT, "", dollars[1]))
    return dollars[0] if has_words else f"${dollars[1].strip()}$"


def is_product(letters: str) -> bool:
    """Whether letters that follow a number are variables, as in `2 xy`, and no word or unit."""
    if letters in ("abc", "xyz"):
        return True
    return len(letters) == 2 and letters.isascii() and letters.lower() not in (*UNITS, *_SHORT_WORDS.split())
