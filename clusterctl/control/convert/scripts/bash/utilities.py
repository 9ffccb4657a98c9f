"""What the commands that scripts use to compute a value would print."""

import os
import re
import shlex
from pathlib import Path

from clusterctl.control.convert.scripts.bash import arithmetic, patterns
from clusterctl.control.convert.scripts.bash.scope import Scope

NAMES = ("echo", "printf", "pwd", "dirname", "basename", "realpath", "readlink", "seq", "expr")
FILTERS = ("cat", "tr", "cut", "wc", "head", "tail", "sed", "bc")
_FORMAT = re.compile(r"%([-0 +]*\d{0,3}(?:\.\d{1,3})?)(.)|[^%]+", re.DOTALL)


def output(words: list[str], stdin: str | None, scope: Scope) -> str | None:
    """Returns None for any other command, and for any form of these that is not known here."""
    name = words[0]
    arguments = words[1:]
    if name == "echo":
        return _echo(arguments)
    if name == "cat" and not arguments:
        return stdin
    sources = [*arguments, (stdin or "") if name in FILTERS else ""]
    if name in NAMES + FILTERS and scope.unknowns("".join(sources)):
        return scope.unknown(f"$({' '.join(words)})", *sources)
    try:
        if name == "printf":
            return _printf(*arguments[arguments[:1] == ["--"] :])
        if name in FILTERS:
            return None if stdin is None else _filter(words, stdin, scope)
        lines = _lines([word for word in words if word != "--"], scope)
    except (ValueError, TypeError, ArithmeticError, LookupError, OSError, re.error):
        return None
    return None if lines is None else "".join(f"{line}\n" for line in lines)


def _echo(words: list[str]) -> str:
    flags = ""
    while words and re.fullmatch("-[neE]+", words[0]):
        flags = flags + words[0]
        words = words[1:]
    return (patterns.unescape if "e" in flags else str)(" ".join(words)) + "\n" * ("n" not in flags)


def _printf(form: str, *arguments: str) -> str:
    pending = list(arguments)

    def fill(found: re.Match[str]) -> str:
        if found[2] in (None, "%"):
            return found[2] or patterns.unescape(found[0])
        text = pending.pop(0) if pending else ""
        if found[2] in "sqb":
            return f"%{found[1]}s" % {"s": str, "q": shlex.quote, "b": patterns.unescape}[found[2]](text)  # type: ignore[operator]
        return found[0] % (int(text or "0", 0) if found[2] in "dioxX" else float(text or "0"))

    text = _FORMAT.sub(fill, form)
    while 0 < len(pending) < len(arguments):
        text += _FORMAT.sub(fill, form)
    return text


def _lines(words: list[str], scope: Scope) -> list[str] | None:
    match words:
        case ["pwd"] | ["pwd", "-L"]:
            return [scope.peek("PWD")]
        case ["pwd", "-P"]:
            return _lines(["realpath", "."], scope)
        case ["realpath", path] | ["realpath" | "readlink", "-f" | "-m" | "-e", path]:
            whole = scope.absolute(path)
            return [os.path.realpath(whole) if whole.startswith("/") else whole]
        case ["dirname", path] if path != "~":
            return [path.rstrip("/").rpartition("/")[0].rstrip("/") or ("/" if path.startswith("/") else ".")]
        case ["basename", path, *suffix] if not path.startswith("-") and path != "~":
            name = path.rstrip("/").rpartition("/")[2] or path[:1]
            return [name.removesuffix("".join(suffix)) or name]
        case ["git", "rev-parse", "--show-toplevel"] | ["git", "-C", _, "rev-parse", "--show-toplevel"]:
            start = Path(scope.absolute(words[2] if words[1] == "-C" else "."))
            return [str(folder) for folder in (start, *start.parents) if (folder / ".git").exists()][
                :1
            ] or None
        case ["seq", *rest]:
            found = re.fullmatch(r"(?:-s ?(\S) )?(?:(-?\d+) )?(?:(-?\d+) )?(-?\d+)", " ".join(rest))
            if not found:
                return None
            step = int(found[3] or 1)
            numbers = range(int(found[2] or 1), int(found[4]) + (1 if step > 0 else -1), step)
            if len(numbers) > patterns.MAX_ITEMS:
                return None
            return [found[1].join(map(str, numbers))] if found[1] else list(map(str, numbers))
        case ["expr", *terms] if all(re.fullmatch(r"0|-?[1-9]\d*|[-+*/%()]", term) for term in terms):
            return _integer(" ".join(terms), scope)
    return None


def _integer(text: str, scope: Scope) -> list[str] | None:
    number = arithmetic.evaluate(text, scope)
    return [str(number)] if isinstance(number, int) else None


def _filter(words: list[str], text: str, scope: Scope) -> str | None:
    lines: list[str] | None = text.removesuffix("\n").split("\n") if text else []
    assert lines is not None
    if words[0] in ("cut", "head", "tail"):  # -d/ is -d /
        words = [
            part for word in words for part in ([word[:2], word[2:]] if re.match("-[dfn].", word) else [word])
        ]
    match words:
        case ["tr", "-d", old]:
            return text.translate(dict.fromkeys(map(ord, _characters(old))))
        case ["tr", old, new] if not re.match("-[a-zA-Z]", old):
            old = _characters(old)
            new = _characters(new)
            return text.translate(str.maketrans(old, new.ljust(len(old), new[-1])[: len(old)]))
        case ["wc", "-l" | "-w" as unit]:
            lines = [str(text.count("\n") if unit == "-l" else len(text.split()))]
        case ["head" | "tail" as end, "-n", count] | ["head" | "tail" as end, count] if count[0] != "+":
            size = int(count) if "-n" in words else -int(count)
            lines = lines[:size] if end == "head" else lines[::-1][: abs(size)][::-1]
        case ["cut", "-d", sign, "-f", field] | ["cut", "-f", field, "-d", sign]:
            first, dash, last = field.partition("-")
            wanted = slice(int(first or 1) - 1, int(last) if last else None if dash else int(first))
            lines = [sign.join(line.split(sign)[wanted]) if sign in line else line for line in lines]
        case ["sed", script] if found := re.fullmatch(
            r"s([/|#])([\w ,:=/.-]+?)\1([\w ,:=/.-]*?)\1(g?)", script
        ):
            lines = [re.sub(found[2], found[3], line, count=int(not found[4])) for line in lines]
        case ["bc"] if re.fullmatch(r"[-+*/%() \d]+\n", text) and not re.search(r"\b0\d|\d{10}", text):
            lines = _integer(text, scope)
        case _:
            return None
    return None if lines is None else "".join(f"{line}\n" for line in lines)


def _characters(written: str) -> str:
    """Spells out the ranges in a set of `tr`."""
    text = patterns.unescape(patterns.with_classes(written))
    return re.sub(r"(.)-(.)", lambda ends: "".join(map(chr, range(ord(ends[1]), ord(ends[2]) + 1))), text)
