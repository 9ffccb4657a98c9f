"""Reads the commands of a shell script without running it."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass

from clusterctl.errors import BadInput
from clusterctl.jobs.scripts.words import MAX_LENGTH, Expander, Malformed, piece_end

_GAP = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_OPERATOR = re.compile(r"\n|;;|&&|\|\||&>>?|\d*(?:<<<|<<-?|>>|[<>]&?)|[;&|()]")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_STRAY = re.compile(r"--\w|\+*\w+(\.\w+)+=")  # an option where a command should be
_IGNORED = ("then", "do", "done", "{", "}", "!", "time", "function")
_DECLARERS = ("export", "local", "declare", "readonly")


@dataclass
class Command:
    line: int
    words: list[str]
    env: dict[str, str]  # what the script has exported by then


class Shell:
    def __init__(self, arguments: list[str]) -> None:
        self.variables = {str(number): [text] for number, text in enumerate(arguments, 1)}
        self.variables |= {"HOME": ["~"], "PWD": ["."], "@": arguments, "*": arguments}
        self.commands: list[Command] = []
        self.notes: list[str] = []
        self._expand = Expander(self.variables)
        self._exported: dict[str, None] = {}
        self._branches: list[list[bool]] = []  # of each open `if` or `case`: in use, and one was taken
        self._subjects: list[str] = []
        self._line = 1

    def read(self, text: str, place: object) -> None:
        try:
            for words, ending, document in self._statements(text):
                self._statement(words, ending, document)
        except (Malformed, RecursionError, IndexError) as error:
            reason = error if isinstance(error, Malformed) else "it is not shell that can be followed"
            raise BadInput(f"{place}: line {self._line}: {reason}; check it with `bash -n`") from None

    def _statements(self, text: str) -> Iterator[tuple[list[str | list[str]], str, str]]:
        """Each command's raw words (a list is an array's), the operator after it, and its here-document."""
        at, counted, document = 0, 0, ""
        words: list[str | list[str]] = []
        while at <= len(text):
            token, at = _token(text, at)
            if not words:
                self._line, counted = self._line + text.count("\n", counted, at - len(token)), at - len(token)
            if token == "(" and text[at - 2] == "=":
                items, at = _array(text, at)
                words.append(items)
            elif not _OPERATOR.fullmatch(token):
                words.append(token)
            elif "<" in token or ">" in token:
                target, at = _token(text, at)
                if token in ("<<", "<<-"):
                    mark = re.escape(self._expand.text(target))
                    found = re.compile(rf"[^\n]*(\n(.*?\n)??\t*{mark}$)", re.DOTALL | re.MULTILINE).match(
                        text, at
                    )
                    if not found:
                        raise Malformed(f"the here-document has no line {target}")
                    body = found[2] or ""
                    document = body if re.search("['\"]", target) else self._expand.text(body, quoted=True)
                    text = text[: found.start(1)] + "\n" * found[1].count("\n") + text[found.end(1) :]
            else:
                yield words, token, document
                words, document = [], ""

    def _statement(self, words: list, ending: str, document: str) -> None:
        while words and words[0] in _IGNORED:
            words = words[1:]
        if not words or self._branch(words, ending) or not all(active for active, _ in self._branches):
            return
        declared, exports, assigned = words[0] in _DECLARERS, words[0] == "export", {}
        if declared or words[0] == "env":
            words = words[2:] if str(words[1:]).startswith("['-") else words[1:]
        while words and (found := _ASSIGNMENT.fullmatch(str(words[0]))):
            name, appends, raw = found.groups()
            before = self.variables.get(name, []) if appends else []
            if words[1:] and isinstance(words[1], list):
                value = before + self._fields(words.pop(1))
            else:
                value = ["".join(before[:1]) + self._expand.text(raw)]
            assigned[name], words = value, words[1:]
            self.variables |= assigned if declared or not words else {}
        if exports:
            self._exported |= dict.fromkeys([*assigned, *map(str, words)])
        fields = [field for field in self._fields(words) if not field.isspace()]
        if not fields:
            self.variables |= assigned
        elif fields[0] == "read" and document:
            self.variables[fields[-1]] = [document.strip()]
        elif _STRAY.match(fields[0]) and self.commands:
            self.commands[-1].words += fields
            self.notes.append(
                f"line {self._line}: a shell would end the command above, at a comment or a missing "
                "\\; it is read as if it went on"
            )
        else:
            shown = {
                name: self.variables[name] for name in self._exported if name in self.variables
            } | assigned
            self.commands.append(Command(self._line, fields, {k: " ".join(v) for k, v in shown.items()}))

    def _fields(self, words: list) -> list[str]:
        fields = [field for word in words if isinstance(word, str) for field in self._expand.fields(word)]
        if sum(map(len, fields)) + len(fields) > MAX_LENGTH:
            raise Malformed("a command grows beyond 1 MiB")
        return fields

    def _branch(self, words: list, ending: str) -> bool:
        """Follows `if` and `case`. Returns whether that was all there was to the statement."""
        first = words[0]
        if first in ("if", "case"):
            self._branches.append([False, not all(active for active, _ in self._branches)])
            self._subjects.append(self._expand.text(words[1]) if first == "case" else "")
        if first in ("fi", "esac"):
            self._branches.pop()
            self._subjects.pop()
        elif first in ("if", "elif", "else"):
            self._take(
                first == "else" or (not self._branches[-1][1] and self._holds(self._fields(words[1:])))
            )
            if first == "else":
                del words[0]
                return not words or self._branch(words, ending)
        elif ending == ")" and self._subjects and (subject := self._subjects[-1]):
            patterns = self._expand.text(words[-1]).split("|")
            self._take("$" in subject or any(fnmatch.fnmatchcase(subject, pattern) for pattern in patterns))
        elif first in ("for", "while", "until"):
            self.notes.append(f"line {self._line}: the loop is read once, without its variable")
        elif first != "case":
            return False
        return True

    def _take(self, holds: bool) -> None:
        branch = self._branches[-1]
        branch[:] = holds and not branch[1], holds or branch[1]

    def _holds(self, test: list[str]) -> bool:
        """A variable that the script does not set counts as empty."""
        match [re.sub(r"^\$(\w+|\{\w+\})$", "", word) for word in test]:
            case ["[" | "[[", left, "=" | "==" | "-eq" | "!=" | "-ne" as sign, right, _] if "$" not in left:
                return (left == right) == (sign in ("=", "==", "-eq"))
            case ["[" | "[[", "-z" | "-n" as sign, text, _] if "$" not in text:
                return bool(text) == (sign == "-n")
        self.notes.append(f"line {self._line}: the condition cannot be judged, and is taken to hold")
        return True


def _token(text: str, at: int) -> tuple[str, int]:
    """The next word or operator, and its end. The text's end reads as a new line."""
    start = at = _GAP.match(text, at).end()  # type: ignore[union-attr]
    if at >= len(text):
        return "\n", len(text) + 1
    if found := _OPERATOR.match(text, at):
        return found[0], found.end()
    if patterns := re.compile(r"[^\s;&|()<>$]+(\|[^\s;&|()<>$]+)+(?=\))").match(text, at):  # a|b) in a `case`
        return patterns[0], patterns.end()
    while at < len(text) and text[at] not in " \t\n;&|()<>":
        at = piece_end(text, at)
    return text[start:at], at


def _array(text: str, at: int) -> tuple[list[str], int]:
    items: list[str] = []
    while at <= len(text):
        token, at = _token(text, at)
        if token == ")":
            return items, at
        items += [token] * (token != "\n")
    raise Malformed("a ( is never closed")
