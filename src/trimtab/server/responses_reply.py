"""Writes a chat's reply as the items and the events of OpenAI's Responses API."""

import itertools
import uuid
from collections.abc import Iterator

from trimtab.engine.request import reasoning_tokens
from trimtab.engine.sequence import Sequence
from trimtab.server.replies import ChatReply, Json, Reply
from trimtab.server.responses_request import ResponsesRequest
from trimtab.server.service import ServedModel, Update

# For each of a chat's texts: its item, and that item's one part, after which its events are named.
TEXTS: dict[str, tuple[Json, Json]] = {
    "reasoning_content": ({"type": "reasoning", "summary": []}, {"type": "reasoning_text"}),
    "content": ({"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}),
}


class ResponsesReply(Reply):
    prefix = "resp_"
    request: ResponsesRequest

    def __init__(self, model: ServedModel, sequences: list[Sequence], request: ResponsesRequest) -> None:
        super().__init__(model, sequences, request)
        self._chat = ChatReply(model, sequences, request.model_copy(update={"stream": True}))
        self._items: list[Json] = []
        self._numbers = itertools.count()
        self._ending = dict[str, object](status="in_progress")

    def whole(self, updates: list[Update]) -> Json:
        self.pieces(updates[0])
        return self._response()

    def opening(self) -> list[Json]:
        return [self._event(name, response=self._response()) for name in ("created", "in_progress")]

    def pieces(self, update: Update) -> list[Json]:
        return [event for piece in self._chat.pieces(update) for event in self._events(piece)]

    def closing(self) -> list[Json]:
        return [self._event(str(self._ending["status"]), response=self._response())]

    def failure(self, body: Json) -> Json:
        error = {"code": body["error"]["code"] or "server_error", "message": body["error"]["message"]}
        return self._event("failed", response=self._response() | {"status": "failed", "error": error})

    def _events(self, piece: Json) -> Iterator[Json]:
        [choice] = piece["choices"]
        for field, (item, part) in TEXTS.items():
            text = choice["delta"].get(field)
            if text:
                if not self._items or self._items[-1]["type"] != item["type"]:
                    yield from self._open(item | {"content": []})
                    yield self._part_event("content_part.added", part=part | {"text": ""})
                    self._items[-1]["content"] = [part | {"text": ""}]
                self._items[-1]["content"][0]["text"] += text
                yield self._part_event(f"{part['type']}.delta", delta=text, logprobs=[])
        for call in choice["delta"].get("tool_calls", ()):
            names = self._names(call["function"]["name"])
            arguments = call["function"]["arguments"]
            yield from self._open({"type": "function_call", "call_id": call["id"], **names, "arguments": ""})
            self._items[-1]["arguments"] = arguments
            yield self._item_event("function_call_arguments.delta", delta=arguments)
            yield self._item_event("function_call_arguments.done", name=names["name"], arguments=arguments)
        if choice["finish_reason"]:
            is_cut = choice["finish_reason"] == "length"
            status = "incomplete" if is_cut else "completed"
            yield from self._close(status)
            self._ending = {"status": status, "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
            self._ending |= {"usage": self._usage()} | ({"receipt": piece["receipt"]} if "receipt" in piece else {})

    def _names(self, name: str) -> dict[str, str]:
        """Return the fields by which the client knows a function."""
        return self.request.namespaced.get(name, {"name": name})

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        item = item | {"id": f"item_{uuid.uuid4().hex}", "status": "in_progress"}
        self._items.append(dict(item))
        yield self._item_event("output_item.added", item=item)

    def _close(self, status: str) -> Iterator[Json]:
        for item in self._items[-1:]:
            for part in item.get("content", ()):
                yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=[])
                yield self._part_event("content_part.done", part=part)
            item["status"] = status
            yield self._item_event("output_item.done", item=item)

    def _response(self) -> Json:
        request = self.request
        choice = self.request.tool_choice
        functions = [
            {"type": "function", "parameters": None, "strict": False} | tool["function"]
            for tool in request.without_namespaces().tools
        ]
        return {
            **{"id": self.id, "object": "response", "created_at": self.created, "model": self.model.name},
            **{"output": list(self._items), "error": None, "incomplete_details": None, "usage": None, "store": False},
            "tools": functions + request.namespaces,
            "tool_choice": choice
            if isinstance(choice, str)
            else {"type": "function", **self._names(choice.function.name)},
            "parallel_tool_calls": request.parallel_tool_calls,
            **self._ending,
        }

    def _usage(self) -> Json:
        [sequence] = self.sequences
        read = len(sequence.request.prompt_ids)
        written = len(sequence.output.token_ids)
        reasoning = reasoning_tokens(sequence.request, sequence.output, self.model.tokenizer)
        return {
            **{"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
            "input_tokens_details": {
                "cached_tokens": sequence.cached_tokens,
                "cache_write_tokens": read - sequence.cached_tokens,
            },
            "output_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _part_event(self, name: str, /, **fields: object) -> Json:
        return self._item_event(name, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: object) -> Json:
        return self._event(name, output_index=len(self._items) - 1, item_id=self._items[-1]["id"], **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
