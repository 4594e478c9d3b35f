"""From pydantic's JSON Schema to the structural schema that Kubernetes accepts."""

from typing import Any

from pydantic import BaseModel

Schema = dict[str, Any]

_KEPT = (
    "description",
    "type",
    "enum",
    "pattern",
    "minimum",
    "maximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "maxProperties",
    "required",
)


def structural_schema(model: type[BaseModel]) -> Schema:
    """The schema of a model. `x-kubernetes-*` keys in a field's `json_schema_extra` pass through."""
    schema = model.model_json_schema(by_alias=True)
    return _convert(schema, schema.get("$defs", {}))


def _convert(source: Schema, definitions: dict[str, Schema]) -> Schema:
    source = dict(source)
    if "$ref" in source:
        return _convert(definitions[source.pop("$ref").rpartition("/")[2]] | source, definitions)
    if "anyOf" in source:
        options = [option for option in source.pop("anyOf") if option != {"type": "null"}]
        if len(options) == 1:
            return _convert(options[0] | source, definitions)
        union = _union([_convert(option, definitions) for option in options])
        return union | {key: source[key] for key in ("description", "default") if source.get(key) is not None}

    schema = {key: value for key, value in source.items() if key in _KEPT or key.startswith("x-kubernetes-")}
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    if source.get("default") not in (None, [], {}):
        schema["default"] = source["default"]
    if "const" in source:
        schema["enum"] = [source["const"]]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in source:
            schema |= {bound: source[exclusive], exclusive: True}
    if "properties" in source:
        schema["properties"] = {name: _convert(field, definitions) for name, field in source["properties"].items()}
    elif source.get("type") == "array":
        schema["items"] = _convert(source.get("items", {}), definitions)
    elif isinstance(source.get("additionalProperties"), dict):
        schema["additionalProperties"] = _convert(source["additionalProperties"], definitions)
    elif source.get("type", "object") == "object":
        schema["x-kubernetes-preserve-unknown-fields"] = True
    return schema


def _union(options: list[Schema]) -> Schema:
    """Kubernetes has one union type, integer or string. Any other is stored as given and checked by the operator."""
    by_type = {option.get("type"): option for option in options}
    if by_type.keys() != {"integer", "string"}:
        return {"x-kubernetes-preserve-unknown-fields": True}
    # Each keyword binds only values of its own type, except `enum`, which would refuse every integer.
    schema = by_type["integer"] | by_type["string"]
    del schema["type"]
    if words := schema.pop("enum", None):
        schema["pattern"] = f"^({'|'.join(words)})$"
    return schema | {"x-kubernetes-int-or-string": True}
