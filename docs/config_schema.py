"""Prints docs/config.schema.json, for editors, from the config classes. `make docs` runs it."""

import json

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import (
    BeforeValidatorFunctionSchema,
    DictSchema,
    ModelFieldsSchema,
    ModelSchema,
)

from vlmcore.config.fields import as_list
from vlmcore.config.promotion import as_guards
from vlmcore.config.registry import BUILT_IN

# A list whose items may come with their own weight, and the item's key beside that.
_WEIGHTED = {"weights": ("train", "path"), "reward_weights": ("reward", "metric")}


class AsTyped(GenerateJsonSchema):
    """It also allows what the validators take: one item for a list, and an empty key."""

    def function_before_schema(self, schema: BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        found = super().function_before_schema(schema)
        if schema["function"]["function"] is as_list:
            return {"anyOf": [found, found["items"], {"type": "null"}]}
        if schema["function"]["function"] is as_guards:
            one = {"anyOf": [found["items"], {"type": "string"}]}
            return {"anyOf": [found | {"items": one}, one, {"type": "null"}]}
        return found

    def model_fields_schema(self, schema: ModelFieldsSchema) -> JsonSchemaValue:
        found = super().model_fields_schema(schema)
        keys = found["properties"]
        for weights, (listed, name) in _WEIGHTED.items():
            if weights in keys:
                items, one = keys[listed]["anyOf"][:2]
                own = {name: one, "weight": keys[weights]["items"]}
                weighted = {"type": "object", "properties": own, "additionalProperties": False}
                items["items"] = {"anyOf": [one, weighted | {"required": [name]}]}
        return found

    def dict_schema(self, schema: DictSchema) -> JsonSchemaValue:
        return super().dict_schema(schema) | {"type": ["object", "null"]}

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        found = super().model_schema(schema)
        return found if "required" in found else found | {"type": ["object", "null"]}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def page() -> str:
    classes = [(listing.config_class, "validation") for listing in BUILT_IN.values()]
    references, definitions = models_json_schema(classes, schema_generator=AsTyped)
    by_recipe = [
        {
            "if": {"properties": {"recipe": {"const": recipe}}},
            "then": references[listing.config_class, "validation"],
        }
        for recipe, listing in BUILT_IN.items()
    ]
    schema = {
        "$schema": AsTyped.schema_dialect,
        "title": "A vlmflow run",
        "properties": (named := {"recipe": {"enum": list(BUILT_IN)}}),
        # A stage's settings are whole only with the top level's, so `vlmflow plan` checks those.
        "if": {"required": ["stages"]},
        "then": {"properties": {"stages": {"type": "array", "items": {"properties": named}}}},
        "else": {"required": ["recipe"], "allOf": by_recipe},
    }
    return json.dumps(schema | definitions, indent=1) + "\n"


if __name__ == "__main__":
    print(page(), end="")
