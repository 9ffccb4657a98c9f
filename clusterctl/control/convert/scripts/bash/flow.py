"""Follows a script's lists, conditions and loops."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from tree_sitter import Node

from clusterctl.control.convert.scripts import syntax
from clusterctl.control.convert.scripts.bash import patterns
from clusterctl.control.convert.scripts.bash.scope import ExitStatus
from clusterctl.control.convert.scripts.bash.state import Jump, State, joined

MAX_ROUNDS = 1000
_SIMPLE = re.compile(r"(declaration_|unset_|test_)?command|variable_assignments?")
_CHAINS = ("list", "pipeline", "negated_command", "redirected_statement")


@dataclass
class Stage:
    """One command of a pipeline."""

    node: Node
    redirects: list[Node] = field(default_factory=list)


class Flow(State):
    def simple(self, stage: Stage) -> None:
        raise NotImplementedError

    def run(self, nodes: list[Node]) -> None:
        pending = nodes[::-1]
        while pending:
            node = pending.pop()
            syntax.check_time(self.expander.deadline)
            if pending and pending[-1].type == "&":
                with self.subshell():
                    self.run([node])
            elif node.is_named and not node.is_extra:
                self.offset = node.start_byte
                pending += reversed(self._visit(node) or [])

    def _visit(self, node: Node) -> list[Node] | None:
        """Reads one node, and returns those inside it that run next."""
        match node.type:
            case kind if kind in _CHAINS:
                self._chain(node)
            case kind if _SIMPLE.fullmatch(kind):
                self._stage(Stage(node))
            case "compound_statement" if node.children[0].type == "((":
                self.status = self.builtins.calculate(self.source.of(node)[2:-2])
            case "program" | "compound_statement" | "do_group":
                return node.children
            case "subshell":
                with self.subshell():
                    self.run(node.children)
            case "function_definition":
                name, body = (node.children_by_field_name(part)[0] for part in ("name", "body"))
                self.functions[self.source.of(name)] = self.source, body
            case "if_statement":
                return self._if([node, *(child for child in node.children if child.type.endswith("_clause"))])
            case "case_statement":
                self._case(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
        return None

    def _chain(self, node: Node) -> None:
        """The grammar groups && || | ! and redirects otherwise than bash, so they are grouped anew."""
        links: list[tuple[str, list[Stage]]] = [("", [])]  # each pipeline, after its && or || and its !
        pending = [node]
        while pending:
            part = pending.pop()
            if part.type in _CHAINS:
                pending += reversed(part.children)
            elif part.type in ("&&", "||"):
                links.append((part.type, []))
            elif part.type == "!":
                links[-1] = links[-1][0] + "!", links[-1][1]
            elif part.type.endswith("_redirect"):
                for stage in links[-1][1][-1:]:
                    stage.redirects.append(part)
            elif part.is_named and not part.is_extra:
                links[-1][1].append(Stage(part))
        for sign, stages in links:
            pipeline = partial(self._pipeline, stages, "!" in sign)
            goes_on = self.status
            goes_on = ExitStatus() if sign in ("", "!") else goes_on if "&" in sign else goes_on.negated()
            if goes_on.doubt:
                self.guess(goes_on, pipeline, partial(setattr, self, "status", ExitStatus(int("&" in sign))))
            elif not goes_on.code:
                pipeline()

    def _pipeline(self, stages: list[Stage], negated: bool) -> None:
        stdin = self.builtins.stdin
        for stage in stages[:-1]:
            with self.captured() as output, self.subshell():
                self._stage(stage)
            self.builtins.stdin = joined(output)
        if stages[1:]:
            with self.subshell():
                self._stage(stages[-1])
            self.builtins.stdin = stdin
        elif stages:
            self._stage(stages[0])
        self.status = self.status.negated() if negated else self.status

    def _stage(self, stage: Stage) -> None:
        """Runs a command with its redirects."""
        node = stage.node
        text = self.source.text
        outer = (self.builtins.stdin, self.output)
        self.offset = node.start_byte
        fed = False
        for redirect in [
            *(part for part in node.children if part.type.endswith("_redirect")),
            *stage.redirects,
        ]:
            start = redirect.start_byte
            written = self.source.of(redirect).lstrip("01")
            if written.startswith("<<<"):
                word = "".join(self.source.words(redirect.named_children)[:1])
                self.builtins.stdin = self.expander.value(word) + "\n"
            elif found := syntax.HERE_DOCUMENT.match(text, start):
                body = re.sub(r"(?m)^\t+", "", found["body"]) if found["sign"] == "<<-" else found["body"]
                self.builtins.stdin = (
                    body if found["quote"] else self.expander.value(body.replace('\\"', '\\\\"'), True)
                )
            elif written.startswith("<"):
                found = re.fullmatch(r"<\s+<\((.*)\)", written, re.DOTALL)
                self.builtins.stdin = self.expander.output_of(found[1]) if found else None
            elif written.startswith((">", "&>")) and not re.fullmatch(r"\s[2-9]", text[start - 2 : start]):
                self.output = []
            fed |= written.startswith("<")
        try:
            self.simple(stage) if _SIMPLE.fullmatch(node.type) else self.run([node])
        finally:
            self.builtins.stdin, self.output = outer[0] if fed else self.builtins.stdin, outer[1]

    def _if(self, clauses: list[Node]) -> list[Node]:
        for at, clause in enumerate(clauses):
            parts = [part for part in clause.children if not part.type.endswith("_clause")]
            then = next((at for at, part in enumerate(parts) if part.type == "then"), 0)
            self.run(parts[:then])
            holds = self.status if then else ExitStatus()
            self.status = ExitStatus()
            if holds.doubt:
                rest = clauses[at + 1 :]
                self.guess(holds, partial(self.run, parts[then:]), lambda: self.run(self._if(rest)))  # noqa: B023
                return []
            if not holds.code:
                return parts[then:]
        return []

    def _case(self, node: Node) -> None:
        self.condition = "".join(self.source.words(node.children_by_field_name("value")))
        subject = self.scope.without_unset(self.expander.value(self.condition))
        self.status = ExitStatus()
        self._items(subject, [child for child in node.children if child.type == "case_item"])

    def _items(self, subject: str, items: list[Node]) -> None:
        falls = False
        for at, item in enumerate(items):
            close = next((part for part in item.children if part.type == ")"), item)
            written = self.source.text[item.start_byte : close.start_byte].removeprefix("(")
            words = (word.replace("\\\n", "").strip() for word in syntax.split(written, "|"))
            choices = [self.scope.without_unset(self.expander.pattern(word)) for word in words]
            body = [part for part in item.children if part.start_byte >= close.end_byte]
            if not falls and "*" not in choices and (doubt := self.scope.doubt(subject + "".join(choices))):
                self.offset = item.start_byte
                others = partial(self._items, subject, items[at + 1 :])
                return self.guess(ExitStatus(0, doubt), partial(self.run, body), others)
            if falls or any(patterns.regex(choice).fullmatch(subject) for choice in choices):
                self.run(body)
                falls = item.children[-1].type == ";&"
                if not falls and item.children[-1].type != ";;&":
                    return None
        return None

    def _loop(self, node: Node) -> None:
        body = node.children_by_field_name("body")
        for _ in self._values(node) if node.type == "for_statement" else self._rounds(node, body[0]):
            try:
                self.run(body)
            except Jump as jump:
                if jump.kind in ("exit", "return"):
                    raise
                if jump.number > 1:
                    raise Jump(jump.kind, jump.number - 1) from None
                if jump.kind == "break":
                    break

    def _values(self, node: Node) -> Iterator[None]:
        name = self.source.of(node.children_by_field_name("variable")[0])
        listed = any(child.type == "in" for child in node.children)
        words = self.source.words(node.children_by_field_name("value")) if listed else ['"$@"']
        self.scope.target, outer = name, self.scope.target
        values = [value for word in words for value in self.expander.arguments(word)]
        self.scope.target, self.status = outer, ExitStatus()
        for value in [self.scope.given[name]] if name in self.scope.given else values:
            self.scope.set(name, value)
            yield

    def _rounds(self, node: Node, body: Node) -> Iterator[None]:
        """Ends early after a round that changed nothing."""
        head = self.source.text[node.start_byte : body.start_byte]
        counts = node.type == "c_style_for_statement"
        start, test, step, *_ = head[head.find("((") + 2 : head.rfind("))")].split(";") + [""] * 2
        self.builtins.calculate(start if counts else "")
        for _ in range(MAX_ROUNDS):
            before = {**self.variables}, self.builtins.stdin
            if counts:
                self.status = self.builtins.calculate(test.strip() or "1")
            else:
                self.run(node.children[1 : node.children.index(body)])
            holds = self.status.negated() if head.startswith("until") else self.status
            self.status = ExitStatus()
            if holds.doubt:
                return self.guess(ExitStatus(0, holds.doubt), partial(self._once, body), lambda: None)
            if holds.code:
                return None
            yield
            self.builtins.calculate(step if counts else "")
            if (self.variables, self.builtins.stdin) == before:
                return None
        self.note(f"{self.where}: the loop is read only {MAX_ROUNDS} times")

    def _once(self, body: Node) -> None:
        try:
            self.run([body])
        except Jump as jump:
            if jump.kind in ("exit", "return"):
                raise
