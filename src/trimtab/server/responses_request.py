"""Reads a request of OpenAI's Responses API, with no state, as a chat's."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from trimtab.data.api_logs import turns_of_items
from trimtab.errors import InputError
from trimtab.server.requests import Body, ChatRequest
from trimtab.text.calls import qualified_name

Json = dict[str, Any]
STATEFUL = ("previous_response_id", "conversation", "background", "prompt")


class _Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[list[_Text], BeforeValidator(_as_parts)]


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class _Reasoning(Body):
    type: str
    content: Parts = Field(default=[])
    summary: Parts = Field(default=[])


class _Call(Body):
    type: str
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    @model_validator(mode="after")
    def _qualify(self) -> Self:
        self.name = qualified_name(self.namespace, self.name)
        return self


class _Result(Body):
    type: str
    call_id: str
    output: Parts


Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_Result, Tag("function_call_output")],
    Discriminator(lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None),
]


class _Function(Body):
    model_config = ConfigDict(extra="allow")

    name: str
    description: str = ""


class _Namespace(Body):
    name: str = Field(min_length=1)
    description: str = ""
    tools: list[Json]

    def functions(self) -> list[_Function]:
        return [_Function.model_validate(tool) for tool in self.tools if tool.get("type") == "function"]

    def flattened(self, function: _Function) -> Json:
        """Return one of its functions for a template, which knows no namespaces."""
        description = "\n\n".join(filter(None, [self.description, function.description]))
        return function.model_dump() | {"name": qualified_name(self.name, function.name), "description": description}


class _Fields(Body):
    """The fields that a chat names or shapes otherwise."""

    input: Annotated[
        list[Item],
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if type(given) is str else given),
    ]
    instructions: str = ""
    tools: list[Json] = Field(default=[])
    tool_choice: str | Json = "auto"
    max_output_tokens: int | None = Field(default=None, ge=0)
    reasoning: Json = Field(default={})
    text: Json = Field(default={})

    def as_chat(self) -> Json:
        # Clients offer built-in tools, such as web search, unasked. A model that never sees them never calls them.
        tools = [tool for tool in self.tools if tool.get("type") == "function"]
        namespaces = [_Namespace.model_validate(tool) for tool in self.tools if tool.get("type") == "namespace"]
        namespaced = {}
        for namespace in namespaces:
            for function in namespace.functions():
                tools.append(namespace.flattened(function))
                namespaced[tools[-1]["name"]] = {"namespace": namespace.name, "name": function.name}
        offered = self.tools + [tool for namespace in namespaces for tool in namespace.tools]
        format = self.text.get("format")
        return {
            "messages": self._messages(),
            "tools": [_nested(tool, "function") for tool in tools],
            "namespaced": namespaced,
            "tool_choice": self._tool_choice(),
            "unusable_tools": [tool for tool in offered if _is_unusable(tool)],
            "namespaces": [tool for tool in self.tools if tool.get("type") == "namespace"],
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.get("effort"),
            "response_format": _nested(format, "json_schema") if isinstance(format, dict) else format,
        }

    def _tool_choice(self) -> str | Json:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice
        if "name" in choice:
            choice = choice | {"name": qualified_name(choice.get("namespace"), choice["name"])}
        return _nested(choice, "function")

    def _messages(self) -> list[Json]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + turns_of_items([item.model_dump() for item in self.input])


class ResponsesRequest(ChatRequest):
    n: Literal[1] = 1
    namespaces: list[Json] = Field(default=[])  # as they were sent
    namespaced: dict[str, dict[str, str]] = Field(default={})  # the client's fields for each name that was qualified
    unusable_tools: list[Json] = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _read_as_chat(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        stateful = next(filter(fields.get, STATEFUL), None)
        if stateful:
            raise InputError(f"This server stores nothing, so it has no {stateful}; send the whole chat as input.")
        chat = fields | _Fields.model_validate(fields).as_chat()
        return {key: value for key, value in chat.items() if value is not None}

    def check_servable(self) -> None:
        super().check_servable()
        if self.unusable_tools:
            kind = str(self.unusable_tools[0].get("type"))
            raise InputError(f"The model cannot call a tool of the type {kind[:80]!r}; send it as a function.")
        names = Counter(tool.function.name for tool in self.checked_tools)
        twice = next((name for name in self.namespaced if names[name] > 1), None)
        if twice:
            raise InputError(f"Two tools are named {twice[:80]!r} once namespaces are put in front; rename one.")

    def without_namespaces(self) -> Self:
        count = len(self.tools) - len(self.namespaced)  # theirs come last
        return self.model_copy(update={"tools": self.tools[:count], "checked_tools": self.checked_tools[:count]})


def _is_unusable(tool: Json) -> bool:
    """Say whether a tool is the client's own, and no function. A built-in one has a type and no name."""
    is_built_in = "type" in tool and "name" not in tool
    return not is_built_in and tool.get("type") not in ("function", "namespace")


def _nested(flat: Json, key: str) -> Json:
    """Return a tool or a format as a chat has it, with all but its type under a key."""
    return {"type": flat.get("type"), key: {name: value for name, value in flat.items() if name != "type"}}
