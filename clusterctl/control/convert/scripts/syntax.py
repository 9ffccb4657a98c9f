"""Parses shell text with tree-sitter-bash, and works around the places where that differs from bash.

The parser is given a copy of the same length in which those places are masked. So a node's offsets index
the original text, and its own `text` must not be used.
"""

import bisect
import functools
import itertools
import re
import time
from collections.abc import Iterable, Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

UNREADABLE = "it is not shell that can be followed"
MAX_SECONDS = 10  # of CPU time for one text: errors and deep nesting can take quadratic time
ATOM = (  # an escape, `$name`, or an expansion on one line with nothing nested in it
    r"""\\[^'\n]|\$(?:[A-Za-z_]\w*|[\d@*#?$!]|\{[^{}()'"`\\\n]*\}|\(\([^()'"\n]*\)\)|\[[\w $*/%+()-]+\])"""
    r"""|(?<!')`(?:#[^`\n]*|(?:[^`'"\\\n]|'[^`'\n]*'|"[^`"\n]*")*)`"""
)
HERE_DOCUMENT = re.compile(
    r"""(?P<sign><<-?)[ \t]*(?P<quote>['"\\]?)(?P<mark>(?<=['"])[^'"\n]++|[^\s;&|<>()]++)"""
    r"(?>(?:\\\n|.)*)\n(?P<body>(?s:.*?))^\t*(?P=mark)$",
    re.MULTILINE,
)
_QUOTED = r"""\\[\s\S]|'[^'\n]*'|"(?>(?:[^"\\\n]|\\.)*)\""""
PLACEHOLDER = r"(?<==)<\w[\w ./-]*>|(?<= )<\w[\w./-]*>(?!\w)"
_MASKS = (  # each character of a match becomes the first of these
    ("_", r"[^\t\n -~]"),  # with only ASCII left, byte offsets count characters
    ("_", rf"(?P<kept>\\')|{ATOM}"),  # it cuts `$A-$B.c` in two, and fails on `${A:-a;b}` and `# comment`
    ("_", rf"(?<![^\s;&|(!])\[\[\s(?:{_QUOTED}|[^'\"\\\n]|(?<=[&|])\n)*?\s\]\]"),  # it knows few tests
    ("_", r"(?P<kept>\bfor\s*\(\()|(?<![^\s;&|!])\(\((?>(?:[^()\n'\"]|\([^()\n'\"]*\))*)\)\)"),  # or sums
    ("_", r"(?<![^\s;&|(])\[(?= )"),  # it wants an expression after `[`, which is an ordinary command
    ("_", PLACEHOLDER),  # an example's <placeholder> is not valid shell
    ("_", r"(?<=\d)#"),  # it wants digits after the base of a number
    ("!", r"(?<=\s)=(?==)"),  # after an argument == it wants a pattern
    (" ", r"(?m)^\\\n|(?<=\s)\d(?=>)"),  # it joins a lone \ to the line above, and may take 2> for a word
)
_NESTED = (  # it fails on `${A:-['a']}` and `${A:-$(((1 + 2) * 3))}`
    r"""\$\{(?>(?:[^{}'"`$\n]|'[^'\n]*'|"[^"`$\n]*")*)\}|\$\(\((?>(?:[^()'"\n]|\([^()'"\n]*\))*)\)\)"""
)
_FLAT = rf"""{ATOM}|\\['\n]|`(?:[^`\\]|\\[\s\S])*`|\$\([^()'"`\\#]*\)"""  # pieces that need no parser
_IN_QUOTES = re.compile(_FLAT, re.ASCII)
_BARE = re.compile(rf"""{_FLAT}|\$'(?:\\[\s\S]|[^'\\])*'|'[^']*'|"(?>(?:[^"$`\\]|{_FLAT})*)\"""", re.ASCII)
_GAP = re.compile(r"(?:\s|\\\n|#.*)*")
_LINE_END = re.compile(r"(?<!\\)\n|[ \t]#")
_COMMANDS = ("command", "declaration_command", "variable_assignments", "file_redirect")
_NOT_INTERPRETED = ("command_substitution", "process_substitution", "test_command", "file_redirect")


class Malformed(Exception):
    """The text is not shell that can be read."""


class Source:
    """A parsed text, and where it came from."""

    def __init__(self, text: str, place: object, first_line: int) -> None:
        self.text = text
        self.place = place
        self._first_line = first_line
        self._newlines = [found.start() for found in re.finditer("\n", text)]

    def line(self, offset: int) -> int:
        return bisect.bisect_left(self._newlines, offset) + self._first_line

    def of(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def words(self, nodes: Iterable[Node]) -> list[str]:
        """Returns the words as written. Nodes with only a line continuation between them are one word."""
        words: list[str] = []
        end = 0
        for node in _operands(nodes):
            if words and not self.text[end : node.start_byte].replace("\\\n", ""):
                words[-1] += self.of(node)
            else:
                words.append(self.of(node))
            end = node.end_byte
        return words

    def own_variables(self, root: Node) -> Iterator[str]:
        """Yields the variables that the text assigns somewhere, other than from themselves."""
        pending = [root]
        while pending:
            node = pending.pop()
            pending += node.children
            found = node.type == "variable_assignment" and re.match(r"\w+", self.of(node))
            if found and not re.search(rf"\$\{{?{found[0]}\b(?!\}}? )", self.of(node)):
                yield found[0]


def _operands(nodes: Iterable[Node]) -> Iterator[Node]:
    """Flattens commands and the expressions of tests, leaving out comments and redirects."""
    for node in nodes:
        if node.type.endswith(("command", "_expression", "_assignments")):
            yield from _operands(node.children)
        elif not node.type.endswith(("comment", "_redirect")):
            yield node


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Node:
    masked = text
    for filler, pattern in _MASKS:
        masked = _mask(masked, pattern, filler)
    for _ in range(8):  # from the inside out
        masked = _mask(masked, _NESTED, "_")
    source, deadline = bytearray(f"{masked}\n\n".encode()), time.thread_time() + MAX_SECONDS

    def chunk(offset: int, _: object) -> bytes:
        return bytes(source[offset : offset + 256]) if time.thread_time() < deadline else b""

    while True:
        root = Parser(Language(tree_sitter_bash.language())).parse(chunk).root_node
        check_time(deadline)
        edits = list(_repairs(root, text))
        if not edits:
            return root
        for start, filler in edits:
            source[start : start + len(filler)] = filler.encode()


def check_time(deadline: float) -> None:
    if time.thread_time() >= deadline:
        raise Malformed(f"it is too long or too deeply nested to be read in {MAX_SECONDS} s")


def _mask(text: str, pattern: str, filler: str) -> str:
    return re.sub(pattern, lambda found: found[0] if found.lastgroup else filler * len(found[0]), text)


def _repairs(root: Node, text: str) -> Iterator[tuple[int, str]]:
    """Yields what to write, and at which offset, before the text is parsed again."""
    pending = [root]
    while pending:
        node = pending.pop()
        pending += reversed(node.children)
        if node.type in _COMMANDS:  # it runs on into the next line after `A=1 B=2` and after some pipelines
            parts = [child for child in node.children if not child.is_extra]
            gaps = (_LINE_END.search(text, a.end_byte, b.start_byte) for a, b in itertools.pairwise(parts))
            line_end = next(filter(None, gaps), None)
            if line_end:
                yield line_end.start(), ";"
        elif node.type == "heredoc_start":
            start = text.rfind("<<", 0, node.start_byte)  # it fails on `<<EOF &`, and ends the body at `EOFx`
            found = HERE_DOCUMENT.match(text, start)
            if found:
                yield found.start(), "<".ljust(len(found["sign"]))
                yield found.start("body"), " " * (found.end() - found.start("body"))
                return


def errors(root: Node, text: str) -> Iterator[tuple[int, str]]:
    """Yields each syntax error's offset and reason, except inside constructs that are not interpreted."""
    pending = [root]
    while pending:
        node = pending.pop()
        if node.is_error or node.is_missing or (node.children and node.children[-1].is_missing):
            yield node.start_byte, _reason(text[node.start_byte :].lstrip())
        elif node.has_error and node.type not in _NOT_INTERPRETED:
            pending += reversed(node.children)


def _reason(rest: str) -> str:
    found = re.match(r"<<-?\s*(\S+)", rest)
    if found:
        return f"the here-document has no line {found[1]}"
    found = re.match(r"""\$?[({]|['"`]""", rest)
    return f"a {found[0]} is never closed" if found else UNREADABLE


def piece_end(text: str, start: int, quoted: bool = False) -> int:
    """Returns where the character, quotation or expansion at `start` ends."""
    found = (_IN_QUOTES if quoted else _BARE).match(text, start)
    if found:
        return found.end()
    opener = re.match(r"\$[({]|`" if quoted else r"""\$[({]|[`"']""", text[start : start + 2])
    if not opener:
        return start + 1
    if opener[0] != "$(" or text.startswith("$((", start):
        return _closed(text, start, opener[0], quoted)
    prefix = ': "' if quoted else ": _"
    for size in (1 << 8, 1 << 12, 1 << 16, len(text)):  # not all the rest for each piece of a long text
        root = parse(prefix + text[start : start + size] + '"' * quoted)
        token = root.descendant_for_byte_range(len(prefix), len(prefix) + 1)
        node = token and token.parent
        if not node or node.is_error or node.children[0] != token or node.children[-1].is_missing:
            continue
        if not node.has_error or start + size >= len(text):
            return start + node.end_byte - len(prefix)
    raise Malformed(f"a {opener[0]} is never closed")


def _closed(text: str, start: int, opener: str, quoted: bool) -> int:
    """Returns the end of a quotation, a ${...} or a $((...))."""
    closer = {"${": "}", "$(": ")"}.get(opener, opener)
    at = start + len(opener)
    depth = 0
    while at < len(text):
        if text[at] == closer and not depth:
            return at + 1
        depth += {"(": 1, ")": -1}.get(text[at], 0) if opener == "$(" else 0
        at = piece_end(text, at, opener == '"' or (quoted and text[at] != '"'))
    raise Malformed(f"a {opener} is never closed")


def split(text: str, sign: str, quoted: bool = False) -> list[str]:
    """Splits at each `sign` that is outside quotations and expansions."""
    parts = [""]
    at = 0
    while at < len(text):
        end = at + 1 if text[at] == sign else piece_end(text, at, quoted)
        parts[-1:] = [parts[-1], ""] if text[at] == sign else [parts[-1] + text[at:end]]
        at = end
    return parts


def items_of(text: str) -> Iterator[str]:
    """Yields the words between an array's parentheses."""
    at = 0
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        while at < len(text) and not text[at].isspace():
            at = piece_end(text, at)
        yield text[gap.end() : at]
