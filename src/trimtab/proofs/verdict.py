"""What `verify` finds about one answer."""

from typing import Literal

from pydantic import BaseModel

from trimtab.proofs.toploc import ProofCheck

Check = Literal["receipt", "model", "lossy", "request", "text", "usage", "proof", "token"]


class Verdict(BaseModel):
    origin: str  # the file and line
    index: int  # among the response's answers
    passed: bool = True
    check: Check | None = None  # the first that failed
    chunk: int | None = None  # where: 0 is the prompt, and 1 the first 32 output tokens
    reason: str | None = None
    proofs: list[ProofCheck | None] = []  # by chunk, if it was replayed. A malformed one is None
    wrong_tokens: list[int] = []  # the places in the output of those that the sampler would not pick

    def fail(self, check: Check, reason: str, chunk: int | None = None) -> None:
        if self.passed:
            self.passed = False
            self.check = check
            self.reason = reason
            self.chunk = chunk
