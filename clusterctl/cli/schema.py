"""Builds the JSON Schemas of inventories, job files and playbooks, with which editors check those files."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.playbook import Playbook
from clusterctl.control.engines import ENGINES, engines_by_task

Schema = dict[str, Any]
_MODELS: dict[str, type[BaseModel]] = {"inventory": Inventory, "playbook": Playbook}


class _ForToml(GenerateJsonSchema):
    """Generates JSON Schemas for TOML files. TOML has no null, so a key that may be None is only optional."""

    def nullable_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Schema:
        return {key: value for key, value in super().default_schema(schema).items() if value is not None}

    def dict_schema(self, schema: Any) -> Schema:
        found = super().dict_schema(schema)
        if "patternProperties" in found:
            return found | {"additionalProperties": False}
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema(kind: str) -> Schema:
    """Returns the JSON Schema of a kind of file: "inventory", "job" or "playbook"."""
    body = _job() if kind == "job" else _MODELS[kind].model_json_schema(schema_generator=_ForToml)
    return {"$schema": _ForToml.schema_dialect} | body | {"title": f"clusterctl {kind}"}


def _job() -> Schema:
    """Returns the schema of a job file, with one case for each pair of `engine` and `task`.

    An editor then reports mistakes against the matching case alone.
    """
    kinds = engines_by_task()
    links, definitions = models_json_schema(
        [(engine.model, "validation") for engine in kinds.values()],
        schema_generator=_ForToml,
    )

    cases = []
    for (name, task), engine in kinds.items():
        conditions = [_has("engine", name, name == "builtin"), _has("task", task, task == "ppo")]
        cases.append({"if": {"allOf": conditions}, "then": links[engine.model, "validation"]})

    for name in ENGINES:
        tasks = [task for engine_name, task in kinds if engine_name == name]
        uses_engine = _has("engine", name, name == "builtin")
        cases.append({"if": uses_engine, "then": {"properties": {"task": {"enum": tasks}}}})

    return {
        "type": "object",
        "properties": {"engine": {"enum": list(ENGINES)}},
        "allOf": cases,
        **definitions,
    }


def _has(key: str, value: str, by_default: bool = False) -> Schema:
    """Returns a schema that matches if `key` is `value`, and with `by_default` also if `key` is absent."""
    return {"properties": {key: {"const": value}}, "required": [] if by_default else [key]}
