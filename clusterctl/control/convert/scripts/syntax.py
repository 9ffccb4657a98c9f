"""Parses shell text with tree-sitter-bash, and works around the places where that differs from bash.

The parser is given a copy of the text, of the same length, in which those places are overwritten with filler.
A node's offsets therefore index the original text, but the node's own `text` must not be used.
"""

import bisect
import functools
import itertools
import re
import time
from collections.abc import Iterable, Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

UNREADABLE = "this shell syntax cannot be read"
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
# Each entry is a filler character, and a pattern whose matches are overwritten with it before parsing.
_MASKS = (
    # With only ASCII left, byte offsets count characters.
    ("_", r"[^\t\n -~]"),
    # The parser cuts `$A-$B.c` in two, and fails on `${A:-a;b}` and `# comment`.
    ("_", rf"(?P<kept>\\')|{ATOM}"),
    # The parser knows only some of the tests in [[ ... ]].
    ("_", rf"(?<![^\s;&|(!])\[\[\s(?:{_QUOTED}|[^'\"\\\n]|(?<=[&|])\n)*?\s\]\]"),
    # The parser knows only some of the arithmetic in (( ... )).
    ("_", r"(?P<kept>\bfor\s*\(\()|(?<![^\s;&|!])\(\((?>(?:[^()\n'\"]|\([^()\n'\"]*\))*)\)\)"),
    # The parser wants an expression after `[`, which is an ordinary command.
    ("_", r"(?<![^\s;&|(])\[(?= )"),
    # A <placeholder> in an example script is not valid shell.
    ("_", PLACEHOLDER),
    # The parser wants digits after the base of a number.
    ("_", r"(?<=\d)#"),
    # The parser wants a pattern after an argument `==`.
    ("!", r"(?<=\s)=(?==)"),
    # The parser joins a lone \ to the line above, and may take the 2 of 2> for a word.
    (" ", r"(?m)^\\\n|(?<=\s)\d(?=>)"),
)
_NESTED = (  # the parser fails on `${A:-['a']}` and `${A:-$(((1 + 2) * 3))}`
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
    """Raised when shell text has a syntax error, or is too large or too deeply nested to simulate."""


class Source:
    """The text of a shell script, with its file name and the number of its first line."""

    def __init__(self, text: str, place: object, first_line: int) -> None:
        self.text = text
        self.place = place
        self._first_line = first_line
        self._newlines = [found.start() for found in re.finditer("\n", text)]

    def line(self, offset: int) -> int:
        """Returns the line number of an offset in the script."""
        return bisect.bisect_left(self._newlines, offset) + self._first_line

    def of(self, node: Node) -> str:
        """Returns the original text of a node of the syntax tree."""
        return self.text[node.start_byte : node.end_byte]

    def words(self, nodes: Iterable[Node]) -> list[str]:
        """Returns the unexpanded shell words of syntax nodes, joining those split by a line continuation."""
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
        """Yields the variables that a script assigns somewhere.

        An assignment that reads the same variable, as in A=${A:-1}, does not count.
        """
        pending = [root]
        while pending:
            node = pending.pop()
            pending += node.children
            found = node.type == "variable_assignment" and re.match(r"\w+", self.of(node))
            if found and not re.search(rf"\$\{{?{found[0]}\b(?!\}}? )", self.of(node)):
                yield found[0]


def _operands(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields the word nodes inside commands and test expressions, without comments and redirects."""
    for node in nodes:
        if node.type.endswith(("command", "_expression", "_assignments")):
            yield from _operands(node.children)
        elif not node.type.endswith(("comment", "_redirect")):
            yield node


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Node:
    """Parses shell text, and returns the root of its syntax tree."""
    masked = text
    for filler, pattern in _MASKS:
        masked = _mask(masked, pattern, filler)
    for _ in range(8):  # from the inside out
        masked = _mask(masked, _NESTED, "_")
    source = bytearray(f"{masked}\n\n".encode())
    deadline = time.thread_time() + MAX_SECONDS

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
    """Raises Malformed if reading a script has used up its CPU time, which ends at `deadline`."""
    if time.thread_time() >= deadline:
        raise Malformed(f"it is too long or too deeply nested to be read in {MAX_SECONDS} s")


def _mask(text: str, pattern: str, filler: str) -> str:
    """Overwrites each match of a pattern with filler, except where a named group of the pattern matched."""
    return re.sub(pattern, lambda found: found[0] if found.lastgroup else filler * len(found[0]), text)


def _repairs(root: Node, text: str) -> Iterator[tuple[int, str]]:
    """Yields edits (an offset and new text) for the places that tree-sitter has parsed wrongly.

    The caller applies them and parses again.
    """
    pending = [root]
    while pending:
        node = pending.pop()
        pending += reversed(node.children)
        if node.type in _COMMANDS:
            # The parser runs on into the next line after `A=1 B=2`, and after some pipelines.
            parts = [child for child in node.children if not child.is_extra]
            gaps = (_LINE_END.search(text, a.end_byte, b.start_byte) for a, b in itertools.pairwise(parts))
            line_end = next(filter(None, gaps), None)
            if line_end:
                yield line_end.start(), ";"
        elif node.type == "heredoc_start":
            # The parser fails on `<<EOF &` and ends the body at `EOFx`, so the here-document is blanked out.
            start = text.rfind("<<", 0, node.start_byte)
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
    """Describes a shell syntax error, given the text from the error onwards."""
    found = re.match(r"<<-?\s*(\S+)", rest)
    if found:
        return f"the here-document has no line {found[1]}"
    found = re.match(r"""\$?[({]|['"`]""", rest)
    return f"a {found[0]} is never closed" if found else UNREADABLE


def piece_end(text: str, start: int, quoted: bool = False) -> int:
    """Returns the offset after the character, quoted string or expansion that begins at `start`.

    `quoted` means that the shell text is inside double quotes.
    """
    found = (_IN_QUOTES if quoted else _BARE).match(text, start)
    if found:
        return found.end()
    opener = re.match(r"\$[({]|`" if quoted else r"""\$[({]|[`"']""", text[start : start + 2])
    if not opener:
        return start + 1
    if opener[0] != "$(" or text.startswith("$((", start):
        return _closed(text, start, opener[0], quoted)

    # The end of a $(...) takes the parser to find. It gets ever longer excerpts, since parsing all the rest
    # for each piece of a long text would be slow.
    prefix = ': "' if quoted else ": _"
    suffix = '"' if quoted else ""
    for size in (1 << 8, 1 << 12, 1 << 16, len(text)):
        root = parse(prefix + text[start : start + size] + suffix)
        token = root.descendant_for_byte_range(len(prefix), len(prefix) + 1)
        node = token and token.parent
        if not node or node.is_error or node.children[0] != token or node.children[-1].is_missing:
            continue
        if not node.has_error or start + size >= len(text):
            return start + node.end_byte - len(prefix)
    raise Malformed(f"a {opener[0]} is never closed")


def _closed(text: str, start: int, opener: str, quoted: bool) -> int:
    """Returns the offset after the quoted string, ${...} or $((...)) that `opener` begins at `start`."""
    closer = {"${": "}", "$(": ")"}.get(opener, opener)
    at = start + len(opener)
    depth = 0
    while at < len(text):
        if text[at] == closer and not depth:
            return at + 1
        if opener == "$(":
            depth += {"(": 1, ")": -1}.get(text[at], 0)
        in_quotes = opener == '"' or (quoted and text[at] != '"')
        at = piece_end(text, at, in_quotes)
    raise Malformed(f"a {opener} is never closed")


def split(text: str, sign: str, quoted: bool = False) -> list[str]:
    """Splits shell text at each character `sign` that is outside quotes and expansions."""
    parts = [""]
    at = 0
    while at < len(text):
        if text[at] == sign:
            parts.append("")
            at += 1
        else:
            end = piece_end(text, at, quoted)
            parts[-1] += text[at:end]
            at = end
    return parts


def items_of(text: str) -> Iterator[str]:
    """Yields the unexpanded words of a shell array, given the text between its parentheses."""
    end = 0
    while True:
        gap = _GAP.match(text, end)
        if not gap or gap.end() >= len(text):
            return
        start = gap.end()
        end = start
        while end < len(text) and not text[end].isspace():
            end = piece_end(text, end)
        yield text[start:end]
