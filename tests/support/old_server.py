"""Makes today's server answer as one that wrote receipts of format 1, for cases that `tests/release/` does not hold."""

from contextlib import contextmanager
from unittest import mock

from trimtab.proofs import legacy
from trimtab.server.requests import ChatRequest
from trimtab.text.conventions import Conventions


@contextmanager
def writing_format_1():
    def old(body, index, vocabulary, day, seed):
        return body.request_for(legacy.prompt_ids_of(body, vocabulary, day), index, seed)

    with (
        mock.patch.object(ChatRequest, "generation_request", old),
        mock.patch.object(Conventions, "of", legacy.conventions_of),
        mock.patch("trimtab.proofs.receipt.FORMAT_VERSION", 1),
    ):
        yield
