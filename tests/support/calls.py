"""Tools, and calls of them."""

from trimtab.text.call_formats import CALL_FORMATS
from trimtab.text.chat_format import ChatFormat
from trimtab.text.schemas import parameter_types

LAMP = {
    "type": "object",
    "properties": {
        "on": {"type": "boolean"},
        "room": {"anyOf": [{"$ref": "#/$defs/name"}, {"type": "null"}]},
        "note": {"type": "string"},
        "level": {"type": ["number", "null"]},
        "more": {"type": "object"},
        "list": {"type": "array"},
    },
    "$defs": {"name": {"type": "string"}},
}
FUNCTIONS = {"lamp": LAMP, "get-time": {}}
ANY_FORMAT = ChatFormat(calls=list(CALL_FORMATS), types={name: parameter_types(one) for name, one in FUNCTIONS.items()})
ON = '{"name": "lamp", "arguments": {"on": true}}'
