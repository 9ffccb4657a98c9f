"""JSON Schemas of the files that people write, for editors."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.playbook import Playbook
from clusterctl.control.engines import ENGINES, engines_by_task

Schema = dict[str, Any]
_MODELS: dict[str, type[BaseModel]] = {"inventory": Inventory, "playbook": Playbook}


class _ForToml(GenerateJsonSchema):
    """TOML has no null: a key that may be None is one that may be left out."""

    def nullable_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Schema:
        return {key: value for key, value in super().default_schema(schema).items() if value is not None}

    def dict_schema(self, schema: Any) -> Schema:
        found = super().dict_schema(schema)
        return found | ({"additionalProperties": False} if "patternProperties" in found else {})

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema(kind: str) -> Schema:
    body = _job() if kind == "job" else _MODELS[kind].model_json_schema(schema_generator=_ForToml)
    return {"$schema": _ForToml.schema_dialect} | body | {"title": f"clusterctl {kind}"}


def _job() -> Schema:
    """`engine` and `task` pick the model, so that an editor names the faults against that one alone."""
    kinds = engines_by_task()
    links, definitions = models_json_schema(
        [(engine.model, "validation") for engine in kinds.values()],
        schema_generator=_ForToml,
    )
    cases = [
        {
            "if": {"allOf": [_has("engine", name, name == "builtin"), _has("task", task, task == "ppo")]},
            "then": links[engine.model, "validation"],
        }
        for (name, task), engine in kinds.items()
    ]
    tasks = {name: [task for engine, task in kinds if engine == name] for name in ENGINES}
    cases += [
        {"if": _has("engine", name, name == "builtin"), "then": {"properties": {"task": {"enum": known}}}}
        for name, known in tasks.items()
    ]
    return {
        "type": "object",
        "properties": {"engine": {"enum": list(ENGINES)}},
        "allOf": cases,
        **definitions,
    }


def _has(key: str, value: str, by_default: bool = False) -> Schema:
    return {"properties": {key: {"const": value}}, "required": [] if by_default else [key]}
