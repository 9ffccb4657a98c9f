"""An environment with one tool. The row's answer and the rule `math` score the model's last turn."""

import ast
import operator
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class Calculator:
    def reset(self, **row: object) -> str:
        return "\nUse the calculator for every step, and then put the final number in \\boxed{}."

    def calculate(self, expression: str) -> str:
        """Computes an arithmetic expression.

        Args:
            expression: Numbers, parentheses and + - * /, such as (17 + 4) * 2.5.
        """
        result = _value(ast.parse(expression.strip(), mode="eval").body)
        return str(result) if result.denominator == 1 else f"{float(result):.10g}"


def _value(node: ast.expr) -> Fraction:
    """The model's text is never run as Python. An exception reaches the model as the call's result."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError(f"cannot compute {ast.unparse(node)}; use only numbers, parentheses and + - * /")
