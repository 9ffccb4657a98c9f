"""Computes the output of simple commands that scripts use inside $(...), such as dirname, seq and cut."""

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
    """Returns what a simple command such as `echo` or `dirname` would print, without running it.

    Returns None for a command, or a form of one, that is not simulated.
    """
    name = words[0]
    arguments = words[1:]
    if name == "echo":
        return _echo(arguments)
    if name == "cat" and not arguments:
        return stdin

    sources = [*arguments, stdin or ""] if name in FILTERS else arguments
    if name in NAMES + FILTERS and scope.unknowns("".join(sources)):
        return scope.unknown(f"$({' '.join(words)})", *sources)
    try:
        if name == "printf":
            return _printf(*(arguments[1:] if arguments[:1] == ["--"] else arguments))
        if name in FILTERS:
            return None if stdin is None else _filter(words, stdin, scope)
        lines = _lines([word for word in words if word != "--"], scope)
    except (ValueError, TypeError, ArithmeticError, LookupError, OSError, re.error):
        return None
    return None if lines is None else "".join(f"{line}\n" for line in lines)


def _echo(words: list[str]) -> str:
    """Returns what `echo` prints for these arguments."""
    flags = ""
    while words and re.fullmatch("-[neE]+", words[0]):
        flags += words[0]
        words = words[1:]

    text = " ".join(words)
    if "e" in flags:
        text = patterns.unescape(text)
    return text if "n" in flags else text + "\n"


def _printf(form: str, *arguments: str) -> str:
    """Returns what `printf` prints. As in bash, the format is repeated until the arguments run out."""
    pending = list(arguments)

    def fill(found: re.Match[str]) -> str:
        flags, conversion = found.groups()
        if conversion is None:
            return patterns.unescape(found[0])
        if conversion == "%":
            return "%"

        argument = pending.pop(0) if pending else ""
        if conversion == "q":
            argument = shlex.quote(argument)
        elif conversion == "b":
            argument = patterns.unescape(argument)

        if conversion in "sqb":
            return f"%{flags}s" % argument
        if conversion in "dioxX":
            return found[0] % int(argument or "0", 0)
        return found[0] % float(argument or "0")

    text = _FORMAT.sub(fill, form)
    while 0 < len(pending) < len(arguments):
        text += _FORMAT.sub(fill, form)
    return text


def _lines(words: list[str], scope: Scope) -> list[str] | None:
    """Returns the output lines of a command that reads no input, such as `pwd`, or None if not simulated."""
    match words:
        case ["pwd"] | ["pwd", "-L"]:
            return [scope.peek("PWD")]
        case ["pwd", "-P"]:
            return _lines(["realpath", "."], scope)
        case ["realpath", path] | ["realpath" | "readlink", "-f" | "-m" | "-e", path]:
            whole = scope.absolute(path)
            return [os.path.realpath(whole) if whole.startswith("/") else whole]
        case ["dirname", path] if path != "~":
            parent = path.rstrip("/").rpartition("/")[0].rstrip("/")
            if parent:
                return [parent]
            return ["/" if path.startswith("/") else "."]
        case ["basename", path, *suffix] if not path.startswith("-") and path != "~":
            name = path.rstrip("/").rpartition("/")[2] or path[:1]
            return [name.removesuffix("".join(suffix)) or name]
        case ["git", "rev-parse", "--show-toplevel"] | ["git", "-C", _, "rev-parse", "--show-toplevel"]:
            start = Path(scope.absolute(words[2] if words[1] == "-C" else "."))
            roots = [str(folder) for folder in (start, *start.parents) if (folder / ".git").exists()]
            return roots[:1] or None
        case ["seq", *arguments]:
            return _seq(arguments)
        case ["expr", *terms] if all(re.fullmatch(r"0|-?[1-9]\d*|[-+*/%()]", term) for term in terms):
            return _integer(" ".join(terms), scope)
    return None


def _seq(arguments: list[str]) -> list[str] | None:
    """Returns the output lines of `seq [-s SEPARATOR] [FIRST [STEP]] LAST`, or None for any other form."""
    found = re.fullmatch(r"(?:-s ?(\S) )?(?:(-?\d+) )?(?:(-?\d+) )?(-?\d+)", " ".join(arguments))
    if not found:
        return None

    separator = found[1]
    first = int(found[2] or 1)
    step = int(found[3] or 1)
    last = int(found[4])
    numbers = range(first, last + 1 if step > 0 else last - 1, step)
    if len(numbers) > patterns.MAX_ITEMS:
        return None

    lines = [str(number) for number in numbers]
    return [separator.join(lines)] if separator else lines


def _integer(text: str, scope: Scope) -> list[str] | None:
    """Returns the output line of `expr` or `bc` for an integer expression, or None if it is invalid."""
    number = arithmetic.evaluate(text, scope)
    return [str(number)] if isinstance(number, int) else None


def _filter(words: list[str], text: str, scope: Scope) -> str | None:
    """Returns what a filter such as `tr` or `cut` prints for the input `text`, or None if not simulated."""
    lines: list[str] | None = text.removesuffix("\n").split("\n") if text else []
    assert lines is not None
    if words[0] in ("cut", "head", "tail"):
        words = _with_detached_values(words)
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
            wanted = _field_range(field)
            lines = [sign.join(line.split(sign)[wanted]) if sign in line else line for line in lines]
        case ["sed", script]:
            found = re.fullmatch(r"s([/|#])([\w ,:=/.-]+?)\1([\w ,:=/.-]*?)\1(g?)", script)
            if not found:
                return None
            _, old, new, is_global = found.groups()
            lines = [re.sub(old, new, line, count=0 if is_global else 1) for line in lines]
        case ["bc"] if re.fullmatch(r"[-+*/%() \d]+\n", text) and not re.search(r"\b0\d|\d{10}", text):
            lines = _integer(text, scope)
        case _:
            return None
    return None if lines is None else "".join(f"{line}\n" for line in lines)


def _with_detached_values(words: list[str]) -> list[str]:
    """Splits the options -d, -f and -n from their attached values: "-f2" becomes "-f" and "2"."""
    detached = []
    for word in words:
        detached += [word[:2], word[2:]] if re.match("-[dfn].", word) else [word]
    return detached


def _field_range(field: str) -> slice:
    """Returns the slice for the -f value of `cut`, which counts from 1: "2", "2-4", "2-" or "-4"."""
    first, dash, last = field.partition("-")
    start = int(first or 1) - 1
    if not dash:
        return slice(start, int(first))
    return slice(start, int(last) if last else None)


def _characters(written: str) -> str:
    """Expands a character set of `tr`, such as a-z or [:upper:], into all its characters."""
    text = patterns.unescape(patterns.with_classes(written))
    return re.sub(r"(.)-(.)", lambda ends: "".join(map(chr, range(ord(ends[1]), ord(ends[2]) + 1))), text)
