"""Judges `test`, `[ ... ]` and `[[ ... ]]`. A variable that nothing sets counts as empty."""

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
    """`words` are the expanded arguments of `test`."""
    return _Test([expander.scope.without_unset(word) for word in words], expander, double=False).run()


def double(text: str, expander: Expander) -> ExitStatus:
    """`text` is what stands between the brackets."""
    words: list[str] = []
    at = 0
    while (blank := _BLANK.match(text, at)) and (start := blank.end()) < len(text):
        at = start
        depth = 0
        is_pattern = "".join(words[-1:]) in ("=~", "==", "!=", "=")
        if not is_pattern and (sign := _SIGN.match(text, at)):
            at = sign.end()
        else:
            while at < len(text) and (depth or not text[at].isspace()):
                depth += {"(": 1, ")": -1}.get(text[at], 0) if is_pattern else 0
                if depth < 0 or (not is_pattern and _SIGN.match(text, at)):
                    break
                at = piece_end(text, at)
        at = max(at, start + 1)
        words.append(text[start:at])
    return _Test(words, expander, double=True).run()


def _both(left: ExitStatus, right: ExitStatus) -> ExitStatus:
    sure_failure = any(side.code and not side.doubt for side in (left, right))
    return ExitStatus(left.code or right.code, None if sure_failure else left.doubt or right.doubt)


class _Test:
    def __init__(self, words: list[str], expander: Expander, double: bool) -> None:
        self.words = words
        self.expander = expander
        self.scope = expander.scope
        self.double = double

    def run(self) -> ExitStatus:
        written = " ".join(self.words)
        try:
            status = self._either() if self.words else ExitStatus(1)
            if not self.words:
                return status
        except (IndexError, ValueError, re.error):
            pass
        return ExitStatus(
            2, self.scope.doubt(written) or (UnknownValue(f"[[ {written} ]]") if self.double else None)
        )

    def _take(self, single: str, double: str) -> bool:
        found = self.words[:1] == [double if self.double else single]
        del self.words[:found]
        return found

    def _either(self) -> ExitStatus:
        status = self._all()
        while self._take("-o", "||"):
            status = _both(status.negated(), self._all().negated()).negated()
        return status

    def _all(self) -> ExitStatus:
        status = self._term()
        while self._take("-a", "&&"):
            status = _both(status, self._term())
        return status

    def _value(self, word: str) -> str:
        return self.scope.without_unset(self.expander.value(word)) if self.double else word

    def _term(self) -> ExitStatus:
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
        if sign in ("-n", "-z"):
            vague = all((part := self.scope.doubt(letter)) and not part.filled for letter in value)
            doubt = self.scope.doubt(value) if vague else None
            return ExitStatus(int(bool(value) == (sign == "-z")), doubt)
        if sign == "-v":
            name, _, subscript = value.removesuffix("]").partition("[")
            return ExitStatus(int(self.expander.key(name, subscript or "0") not in self.scope.items(name)))
        path = self.scope.local(value)
        if path and sign in ("-e", "-f", "-d", "-r", "-s"):
            holds = {"-f": path.is_file(), "-d": path.is_dir(), "-s": path.stat().st_size > 0}.get(sign, True)
            return ExitStatus(int(not holds))
        doubt = self.scope.doubt(value) or UnknownValue(f"[ {sign} {value} ]")  # the nodes may have the file
        return ExitStatus(int(not path), doubt if value else None)

    def _compare(self, left: str, sign: str, word: str) -> ExitStatus:
        is_pattern = self.double and sign in ("=", "==", "!=", "=~")
        right = self.scope.without_unset(self.expander.pattern(word)) if is_pattern else self._value(word)
        doubt = self.scope.doubt(left + right)
        if doubt:
            return ExitStatus(int(sign not in ("!=", "-ne", "-gt", "-ge")), doubt)
        if sign in _NUMBERS:
            numbers = [
                self.expander.number(side, True) if self.double else int(side) for side in (left, right)
            ]
            if any(isinstance(number, str) for number in numbers):
                raise ValueError(sign)
            return ExitStatus(int(not _NUMBERS[sign](*numbers)))
        if is_pattern and sign == "=~":
            found = re.search(patterns.with_classes(right), left)
            self.scope.variables["BASH_REMATCH"] = [found[0], *found.groups("")] if found else []
            return ExitStatus(int(not found))
        if is_pattern:
            return ExitStatus(int(bool(patterns.regex(right).fullmatch(left)) == (sign == "!=")))
        if sign in _STRINGS:
            return ExitStatus(int(not _STRINGS[sign](left, right)))
        return ExitStatus(1, UnknownValue(f"[ {left} {sign} {right} ]"))
