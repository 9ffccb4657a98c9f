"""What the models of all files share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints


class Section(BaseModel):
    """A TOML table. Unknown keys are refused, and "8" is not a number."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


_NAME = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$"  # Ray's rule for labels
_VARIABLE = r"^[A-Za-z_][A-Za-z0-9_]*$"
_TEXT = r"^[^\x00]*$"
_HOST = r"^[A-Za-z0-9_\[][A-Za-z0-9_.:@%,/\[\]\\+-]*$"
PATTERN_RULES = {
    _NAME: "must be up to 63 letters and digits, with . _ - only between them",
    _VARIABLE: "a variable's name is letters, digits and _, and does not begin with a digit",
    _TEXT: "must not hold a NUL character",
    _HOST: "must be a name or an address as ssh takes it, with no spaces and no leading -",
}

Name = Annotated[str, StringConstraints(pattern=_NAME)]
Variable = Annotated[str, StringConstraints(pattern=_VARIABLE)]
Text = Annotated[str, StringConstraints(min_length=1, pattern=_TEXT)]
HostName = Annotated[str, StringConstraints(pattern=_HOST)]
Env = dict[Variable, Annotated[str, StringConstraints(pattern=_TEXT)]]
