"""Simulates a shell script's control flow: pipelines, && and ||, `if`, `case` and loops."""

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
    """One command of a shell pipeline, with the redirects that follow it."""

    node: Node
    redirects: list[Node] = field(default_factory=list)


@dataclass
class _Pipeline:
    """A shell pipeline, with the && or || that comes before it."""

    operator: str = ""
    negated: bool = False  # by a leading !
    stages: list[Stage] = field(default_factory=list)


def _pipelines(node: Node) -> list[_Pipeline]:
    """Regroups a chain of shell commands into pipelines.

    This is needed because tree-sitter's grammar groups &&, ||, |, ! and redirects differently from bash.
    """
    pipelines = [_Pipeline()]
    pending = [node]
    while pending:
        part = pending.pop()
        current = pipelines[-1]
        if part.type in _CHAINS:
            pending += reversed(part.children)
        elif part.type in ("&&", "||"):
            pipelines.append(_Pipeline(part.type))
        elif part.type == "!":
            current.negated = True
        elif part.type.endswith("_redirect"):
            if current.stages:
                current.stages[-1].redirects.append(part)
        elif part.is_named and not part.is_extra:
            current.stages.append(Stage(part))
    return pipelines


class Flow(State):
    """Walks a shell script's syntax tree in the order in which bash would run it."""

    def simple(self, stage: Stage) -> None:
        """Simulates one simple command, such as a call or an assignment. `Shell` implements this."""
        raise NotImplementedError

    def run(self, nodes: list[Node]) -> None:
        """Simulates a sequence of shell statements. One that is followed by & runs in a subshell."""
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
        """Simulates one node of the syntax tree, and returns any child nodes that are to run next."""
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
                name = node.children_by_field_name("name")[0]
                body = node.children_by_field_name("body")[0]
                self.functions[self.source.of(name)] = (self.source, body)
            case "if_statement":
                later_clauses = [child for child in node.children if child.type.endswith("_clause")]
                return self._if([node, *later_clauses])
            case "case_statement":
                self._case(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
        return None

    def _chain(self, node: Node) -> None:
        """Simulates shell pipelines that are joined by && and ||."""
        for pipeline in _pipelines(node):
            run = partial(self._pipeline, pipeline.stages, pipeline.negated)
            if pipeline.operator == "&&":
                should_run = self.status
            elif pipeline.operator == "||":
                should_run = self.status.negated()
            else:
                should_run = ExitStatus()

            if should_run.doubt:
                status_if_skipped = ExitStatus(1 if pipeline.operator == "&&" else 0)
                self.guess(should_run, run, partial(setattr, self, "status", status_if_skipped))
            elif not should_run.code:
                run()

    def _pipeline(self, stages: list[Stage], negated: bool) -> None:
        """Simulates a shell pipeline, passing each command's output to the next as its input."""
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
        if negated:
            self.status = self.status.negated()

    def _stage(self, stage: Stage) -> None:
        """Simulates one shell command with its redirects, and then undoes the redirects."""
        node = stage.node
        outer_stdin = self.builtins.stdin
        outer_output = self.output
        self.offset = node.start_byte

        own_redirects = [part for part in node.children if part.type.endswith("_redirect")]
        redirects_input = False
        for redirect in own_redirects + stage.redirects:
            if self._redirect(redirect):
                redirects_input = True

        try:
            if _SIMPLE.fullmatch(node.type):
                self.simple(stage)
            else:
                self.run([node])
        finally:
            if redirects_input:
                self.builtins.stdin = outer_stdin
            self.output = outer_output

    def _redirect(self, redirect: Node) -> bool:
        """Applies a shell redirect to the simulated input or output. Returns True if it is of the input."""
        text = self.source.text
        start = redirect.start_byte
        written = self.source.of(redirect).lstrip("01")
        here_document = syntax.HERE_DOCUMENT.match(text, start)

        if written.startswith("<<<"):
            word = "".join(self.source.words(redirect.named_children)[:1])
            self.builtins.stdin = self.expander.value(word) + "\n"
        elif here_document:
            body = here_document["body"]
            if here_document["sign"] == "<<-":
                body = re.sub(r"(?m)^\t+", "", body)
            if not here_document["quote"]:
                body = self.expander.value(body.replace('\\"', '\\\\"'), quoted=True)
            self.builtins.stdin = body
        elif written.startswith("<"):
            substitution = re.fullmatch(r"<\s+<\((.*)\)", written, re.DOTALL)
            self.builtins.stdin = self.expander.output_of(substitution[1]) if substitution else None
        elif written.startswith((">", "&>")):
            is_other_descriptor = re.fullmatch(r"\s[2-9]", text[start - 2 : start])
            if not is_other_descriptor:
                self.output = []
        return written.startswith("<")

    def _if(self, clauses: list[Node]) -> list[Node]:
        """Evaluates the conditions of a shell `if`, and returns the nodes of the branch to run next.

        If a condition is unknown, this guesses and runs a branch itself, and returns no nodes.
        """
        for index, clause in enumerate(clauses):
            parts = [part for part in clause.children if not part.type.endswith("_clause")]
            then = next((at for at, part in enumerate(parts) if part.type == "then"), 0)
            self.run(parts[:then])
            holds = self.status if then else ExitStatus()
            self.status = ExitStatus()
            if holds.doubt:
                rest = clauses[index + 1 :]
                self.guess(holds, partial(self.run, parts[then:]), lambda: self.run(self._if(rest)))  # noqa: B023
                return []
            if not holds.code:
                return parts[then:]
        return []

    def _case(self, node: Node) -> None:
        """Simulates a shell `case` statement."""
        self.condition = "".join(self.source.words(node.children_by_field_name("value")))
        subject = self.scope.without_unset(self.expander.value(self.condition))
        self.status = ExitStatus()
        self._items(subject, [child for child in node.children if child.type == "case_item"])

    def _items(self, subject: str, items: list[Node]) -> None:
        """Runs the branches of a shell `case` whose patterns match `subject`, guessing if that is unknown."""
        falls_through = False
        for index, item in enumerate(items):
            parenthesis = next((part for part in item.children if part.type == ")"), item)
            written = self.source.text[item.start_byte : parenthesis.start_byte].removeprefix("(")
            words = [word.replace("\\\n", "").strip() for word in syntax.split(written, "|")]
            choices = [self.scope.without_unset(self.expander.pattern(word)) for word in words]
            body = [part for part in item.children if part.start_byte >= parenthesis.end_byte]

            doubt = self.scope.doubt(subject + "".join(choices))
            if doubt and not falls_through and "*" not in choices:
                self.offset = item.start_byte
                try_later_branches = partial(self._items, subject, items[index + 1 :])
                self.guess(ExitStatus(0, doubt), partial(self.run, body), try_later_branches)
                return

            if falls_through or any(patterns.regex(choice).fullmatch(subject) for choice in choices):
                self.run(body)
                terminator = item.children[-1].type
                if terminator not in (";&", ";;&"):
                    return
                falls_through = terminator == ";&"

    def _loop(self, node: Node) -> None:
        """Simulates a shell `for`, `while` or `until` loop, with its `break` and `continue`."""
        body = node.children_by_field_name("body")
        iterations = self._values(node) if node.type == "for_statement" else self._rounds(node, body[0])
        for _ in iterations:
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
        """Sets the variable of a shell `for NAME in ...` loop to each value in turn, yielding after each."""
        name = self.source.of(node.children_by_field_name("variable")[0])
        has_list = any(child.type == "in" for child in node.children)
        words = self.source.words(node.children_by_field_name("value")) if has_list else ['"$@"']

        values = []
        with self.scope.assigning(name):
            for word in words:
                values += self.expander.arguments(word)
        if name in self.scope.given:
            values = [self.scope.given[name]]

        self.status = ExitStatus()
        for value in values:
            self.scope.set(name, value)
            yield

    def _rounds(self, node: Node, body: Node) -> Iterator[None]:
        """Yields once for each iteration of a shell `while`, `until` or `for ((...))` loop.

        It stops early after an iteration that changed nothing, and after MAX_ROUNDS iterations.
        """
        head = self.source.text[node.start_byte : body.start_byte]
        is_c_style = node.type == "c_style_for_statement"
        clauses = head[head.find("((") + 2 : head.rfind("))")].split(";") if is_c_style else []
        start, test, step, *_ = [*clauses, "", "", ""]

        self.builtins.calculate(start)
        for _ in range(MAX_ROUNDS):
            before = (dict(self.variables), self.builtins.stdin)
            if is_c_style:
                self.status = self.builtins.calculate(test.strip() or "1")
            else:
                self.run(node.children[1 : node.children.index(body)])
            holds = self.status.negated() if head.startswith("until") else self.status
            self.status = ExitStatus()
            if holds.doubt:
                self.guess(ExitStatus(0, holds.doubt), partial(self._once, body), lambda: None)
                return
            if holds.code:
                return

            yield
            self.builtins.calculate(step)
            if (self.variables, self.builtins.stdin) == before:
                return
        self.note(f"{self.where}: the loop is read only {MAX_ROUNDS} times")

    def _once(self, body: Node) -> None:
        """Runs the body of a shell loop once. `break` and `continue` end only that body."""
        try:
            self.run([body])
        except Jump as jump:
            if jump.kind in ("exit", "return"):
                raise
