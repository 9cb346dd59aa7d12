"""For request bodies: pydantic would report each of a list's million bad items, in gigabytes, under the GIL."""

from typing import Any

from pydantic import BaseModel, GetCoreSchemaHandler
from pydantic_core import CoreSchema


class FailsFast:
    """Mixed into a model, this stops each list and dictionary in its fields' types at the first bad item."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _fail_fast(schema)
        return schema


def _fail_fast(schema: Any) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [inner for key, inner in schema.items() if key != "default" or schema.get("type") != "default"]
    for inner in schema if isinstance(schema, list | tuple) else ():
        _fail_fast(inner)
