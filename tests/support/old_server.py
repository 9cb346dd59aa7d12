"""Makes today's server answer as one that wrote receipts of an older format, for cases that `tests/release/` lacks."""

from contextlib import contextmanager, nullcontext
from unittest import mock

from trimtab.proofs import legacy
from trimtab.server.requests import ChatRequest
from trimtab.text.conventions import Conventions


@contextmanager
def writing_format(version):
    current = Conventions.of

    def conventions(file):
        with mock.patch.object(Conventions, "of", current):
            return legacy.conventions_of(file, version)

    def old(body, index, vocabulary, day, seed):
        return body.request_for(legacy.prompt_ids_of(body, vocabulary, day), vocabulary, index, seed)

    with (
        mock.patch.object(ChatRequest, "generation_request", old) if version == 1 else nullcontext(),
        mock.patch.object(Conventions, "of", conventions),
        mock.patch("trimtab.proofs.receipt.FORMAT_VERSION", version),
    ):
        yield
