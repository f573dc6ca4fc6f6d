"""Rewrites what people type in a document, such as `Kind: GPU`, `yes` or `1_000`, in the form that its schema has."""

import re
from difflib import get_close_matches
from typing import Any

from msgspec import inspect

from duetto.platform.formats.tables.layout import key

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_GROUPED = re.compile(r"\+?\d+(?:_\d{3})*(?:\.\d*)?(?:[eE][+-]?\d+)?")
_LISTS = (inspect.ListType, inspect.VarTupleType, inspect.SetType, inspect.FrozenSetType)


class UnknownFieldError(ValueError):
    """A key that is not a field, or is given twice. `place` is the way to it from the top of the document."""

    def __init__(self, message: str, place: str) -> None:
        super().__init__(message)
        self.place = place


def normalised(data: Any, schema: inspect.Type, place: str = "") -> Any:
    """Whatever cannot be corrected is left as it is, for validation to refuse."""
    if isinstance(schema, inspect.Metadata):
        return normalised(data, schema.type, place)
    if isinstance(schema, inspect.UnionType):
        shapes = (inspect.StructType, inspect.DictType) if isinstance(data, dict) else _LISTS
        options = [option for option in schema.types if not isinstance(option, inspect.NoneType)]
        if isinstance(data, dict | list):
            options = [option for option in options if isinstance(option, shapes)]
        return normalised(data, options[0], place) if len(options) == 1 else data
    if isinstance(data, dict) and isinstance(schema, inspect.StructType):
        return _fields(data, schema, place)
    if isinstance(data, dict) and isinstance(schema, inspect.DictType):
        return {name: normalised(value, schema.value_type, f"{place}.{name}") for name, value in data.items()}
    if isinstance(data, list) and isinstance(schema, _LISTS):
        return [normalised(item, schema.item_type, f"{place}[{number}]") for number, item in enumerate(data)]
    return _scalar(data, schema) if isinstance(data, str) else data


def _fields(data: dict[Any, Any], schema: inspect.StructType, place: str) -> dict[Any, Any]:
    fields = {key(field.encode_name): field for field in schema.fields}
    result = {}
    for name, value in data.items():
        field = fields.get(key(str(name)))
        if field is None:
            if schema.forbid_unknown_fields and name != schema.tag_field:
                names = [field.encode_name for field in schema.fields]
                close = get_close_matches(str(name).lower(), names, 1)
                advice = f"did you mean `{close[0]}`?" if close else f"the fields are {', '.join(names)}"
                raise UnknownFieldError(f"unknown field `{name}`; {advice}", place)
            result[name] = value
        elif field.encode_name in result:
            raise UnknownFieldError(f"`{field.encode_name}` is given twice", place)
        elif value is not None or not isinstance(field.type, (*_LISTS, inspect.DictType)) or field.required:
            result[field.encode_name] = normalised(value, field.type, f"{place}.{field.encode_name}")
    return result


def _scalar(text: str, schema: inspect.Type) -> object:
    if isinstance(schema, inspect.LiteralType):
        return next((value for value in schema.values if key(str(value)) == key(text)), text)
    if isinstance(schema, inspect.BoolType):
        return _FLAGS.get(text.lower(), text)
    if isinstance(schema, inspect.IntType | inspect.FloatType) and _GROUPED.fullmatch(text):
        return float(text)
    return text
