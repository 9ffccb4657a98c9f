"""Evaluates the shell conditions `test`, `[ ... ]` and `[[ ... ]]`. An unset variable counts as empty."""

import operator
import re

from clusterctl.control.convert.scripts.bash import patterns
from clusterctl.control.convert.scripts.bash.expansion import Expander
from clusterctl.control.convert.scripts.bash.scope import ExitStatus, UnknownValue
from clusterctl.control.convert.scripts.syntax import piece_end

_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_STRINGS = {"=": operator.eq, "==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
_BINARY = (*_NUMBERS, *_STRINGS, "=~", "-nt", "-ot", "-ef")
_SIGN = re.compile(r"&&|\|\||[()<>]")
_BLANK = re.compile(r"(?:\s|\\\n)*")


def single(words: list[str], expander: Expander) -> ExitStatus:
    """Evaluates the shell command `test` or `[ ... ]`, given its expanded arguments."""
    return _Test([expander.scope.without_unset(word) for word in words], expander, double=False).run()


def double(text: str, expander: Expander) -> ExitStatus:
    """Evaluates the shell condition `[[ ... ]]`, given the unexpanded text between the brackets."""
    words: list[str] = []
    end = 0
    while True:
        blank = _BLANK.match(text, end)
        if not blank or blank.end() >= len(text):
            break
        start = blank.end()
        is_pattern = "".join(words[-1:]) in ("=~", "==", "!=", "=")
        end = max(_word_end(text, start, is_pattern), start + 1)
        words.append(text[start:end])
    return _Test(words, expander, double=True).run()


def _word_end(text: str, start: int, is_pattern: bool) -> int:
    """Returns the offset at which a word inside `[[ ... ]]` ends. A pattern may contain parentheses."""
    sign = _SIGN.match(text, start)
    if sign and not is_pattern:
        return sign.end()

    at = start
    depth = 0
    while at < len(text) and (depth or not text[at].isspace()):
        if is_pattern:
            depth += {"(": 1, ")": -1}.get(text[at], 0)
        if depth < 0 or (not is_pattern and _SIGN.match(text, at)):
            break
        at = piece_end(text, at)
    return at


def _both(left: ExitStatus, right: ExitStatus) -> ExitStatus:
    """Returns the exit status of `left && right`. It is certain if either side certainly fails."""
    code = left.code or right.code
    if any(side.code and not side.doubt for side in (left, right)):
        return ExitStatus(code)
    return ExitStatus(code, left.doubt or right.doubt)


def _status(holds: bool, doubt: UnknownValue | None = None) -> ExitStatus:
    return ExitStatus(0 if holds else 1, doubt)


class _Test:
    """Parses and evaluates the words of one shell condition. `double` is True for `[[ ... ]]`."""

    def __init__(self, words: list[str], expander: Expander, double: bool) -> None:
        self.words = words
        self.expander = expander
        self.scope = expander.scope
        self.double = double

    def run(self) -> ExitStatus:
        """Evaluates the whole condition. One that cannot be parsed gets the exit status 2."""
        written = " ".join(self.words)
        try:
            status = self._either() if self.words else ExitStatus(1)
            if not self.words:
                return status
        except (IndexError, ValueError, re.error):
            pass

        doubt = self.scope.doubt(written)
        if not doubt and self.double:
            doubt = UnknownValue(f"[[ {written} ]]")
        return ExitStatus(2, doubt)

    def _take(self, single: str, double: str) -> bool:
        """Consumes the next word if it is the operator, which is spelled `double` inside `[[ ... ]]`."""
        sign = double if self.double else single
        if self.words[:1] != [sign]:
            return False
        self.words.pop(0)
        return True

    def _either(self) -> ExitStatus:
        """Evaluates conditions that are joined by `-o` or `||`."""
        status = self._all()
        while self._take("-o", "||"):
            status = _both(status.negated(), self._all().negated()).negated()
        return status

    def _all(self) -> ExitStatus:
        """Evaluates conditions that are joined by `-a` or `&&`."""
        status = self._term()
        while self._take("-a", "&&"):
            status = _both(status, self._term())
        return status

    def _value(self, word: str) -> str:
        return self.scope.without_unset(self.expander.value(word)) if self.double else word

    def _term(self) -> ExitStatus:
        """Evaluates one comparison, unary test, negation or parenthesized condition."""
        first = self.words.pop(0)
        words = self.words
        if len(words) > 1 and words[0] in _BINARY:
            return self._compare(self._value(first), words.pop(0), words.pop(0))
        if first == "!" and words:
            return self._term().negated()
        if first == "(" and words:
            status = self._either()
            if words.pop(0) != ")":
                raise ValueError(first)
            return status
        if re.fullmatch("-[a-zA-Z]", first) and words:
            return self._unary(first, self._value(words.pop(0)))
        return self._unary("-n", self._value(first))

    def _unary(self, sign: str, value: str) -> ExitStatus:
        """Evaluates a test with one operand, such as `-z TEXT` or `-f FILE`."""
        if sign in ("-n", "-z"):
            # The result is a guess only if the text is made of unknown values that may all be empty.
            parts = [self.scope.doubt(character) for character in value]
            may_be_empty = all(part and not part.filled for part in parts)
            doubt = self.scope.doubt(value) if may_be_empty else None
            return _status(bool(value) == (sign == "-n"), doubt)

        if sign == "-v":
            name, _, subscript = value.removesuffix("]").partition("[")
            return _status(self.expander.key(name, subscript or "0") in self.scope.items(name))

        path = self.scope.local(value)
        if path and sign in ("-e", "-f", "-d", "-r", "-s"):
            results = {"-f": path.is_file(), "-d": path.is_dir(), "-s": path.stat().st_size > 0}
            return _status(results.get(sign, True))
        doubt = self.scope.doubt(value) or UnknownValue(f"[ {sign} {value} ]")  # the nodes may have the file
        return _status(path is not None, doubt if value else None)

    def _compare(self, left: str, sign: str, word: str) -> ExitStatus:
        """Evaluates a test with two operands, such as `A = B` or `A -lt B`. `word` is not yet expanded."""
        is_pattern = self.double and sign in ("=", "==", "!=", "=~")
        right = self.scope.without_unset(self.expander.pattern(word)) if is_pattern else self._value(word)
        doubt = self.scope.doubt(left + right)
        if doubt:  # guess that the two differ, and that the left is the larger
            return _status(sign in ("!=", "-ne", "-gt", "-ge"), doubt)

        if sign in _NUMBERS:
            numbers = [
                self.expander.number(side, True) if self.double else int(side) for side in (left, right)
            ]
            if any(isinstance(number, str) for number in numbers):
                raise ValueError(sign)
            return _status(_NUMBERS[sign](*numbers))
        if is_pattern and sign == "=~":
            found = re.search(patterns.with_classes(right), left)
            self.scope.variables["BASH_REMATCH"] = [found[0], *found.groups("")] if found else []
            return _status(found is not None)
        if is_pattern:
            matches = patterns.regex(right).fullmatch(left) is not None
            return _status(not matches if sign == "!=" else matches)
        if sign in _STRINGS:
            return _status(_STRINGS[sign](left, right))
        return ExitStatus(1, UnknownValue(f"[ {left} {sign} {right} ]"))
