"""The base classes and string types that inventories, jobs and playbooks share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    WrapValidator,
)

from clusterctl.common.config.sources import user_path


class InvalidKey(ValueError):
    """What a validator of a whole job raises. `key` is the dotted name of the setting at fault."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """A TOML table. Unknown keys are refused, and "8" is not a number."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    def fill_in(self, table: str, **values: Any) -> None:
        """Gives the inner table `table` these values, for those of the keys that the user has left out.

        The keys still count as left out afterwards. The inner table is replaced by a copy, so other copies
        of this section are not changed.
        """
        section = getattr(self, table)
        left_out = {key: value for key, value in values.items() if section.leaves_out(key)}

        filled = section.model_copy(update=left_out)
        filled.model_fields_set.difference_update(left_out)
        vars(self)[table] = filled  # setattr would mark the table as set by the user

    def leaves_out(self, key: str) -> bool:
        """Whether the user has given the key no value."""
        return key not in self.model_fields_set or getattr(self, key) is None


class SettingsFile(Section):
    """A whole settings file, with the path from which it was read."""

    format: Literal[1] = Field(default=1, description="The version of the file's format.")
    _path: Path

    @property
    def path(self) -> Path:
        return self._path

    def local_file(self, text: str) -> Path:
        """Returns a path on this machine. A relative one counts from the settings file's folder."""
        return self._path.absolute().parent / user_path(text)


def matching(pattern: str, problem: str) -> AfterValidator:
    """Returns a validator that refuses text which does not match `pattern`, with `problem` as its reason."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f'"{text}" {problem}')
        return text

    return AfterValidator(check)


def either(kinds: str) -> WrapValidator:
    """Returns a validator that gives one message for a union, in place of one for each of its members."""

    def check(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"must be {kinds}, not {value!r:.60}") from None

    return WrapValidator(check)


_NAME = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$"  # Ray's rule for labels
_VARIABLE = r"^[A-Za-z_][A-Za-z0-9_]*$"
_TEXT = r"^[^\x00]*$"
_HOST = r"^[A-Za-z0-9_\[][A-Za-z0-9_.:@%,/\[\]\\+-]*$"
# The message for a value that does not match each pattern.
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
Gbps = Annotated[float, Field(ge=0.001, le=10_000)]  # a link's speed in Gbit/s
Env = dict[Variable, Annotated[str, StringConstraints(pattern=_TEXT)]]
