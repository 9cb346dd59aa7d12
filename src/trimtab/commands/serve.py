"""`trimtab serve`."""

from collections.abc import Callable
from typing import Self

from pydantic import BaseModel, Field, model_validator

from trimtab.commands.engine_options import DecodingOptions
from trimtab.errors import InputError
from trimtab.values import Size


class ServeOptions(DecodingOptions):
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes any free one.")
    api_key: str | None = Field(
        default=None, min_length=1, repr=False, description="Demand this bearer token. By default $TRIMTAB_API_KEY."
    )
    parallel: int = Field(default=8, ge=1, le=256, description="Answers that are decoded together.")
    max_queue: int = Field(default=64, ge=0, description="Answers that may wait besides. More get a 429.")
    max_body: Size = Field(default="2MB", description="A request's largest body. A larger one gets a 413.")
    toploc_verification: bool = Field(default=False, description="Add a receipt and fingerprints to each answer.")
    toploc_verification_topk: int | None = Field(
        default=None, ge=1, description="Values in a fingerprint. By default 128, which receipts always take."
    )

    @model_validator(mode="after")
    def _check_topk(self) -> Self:
        if self.toploc_verification_topk and not self.toploc_verification:
            raise InputError("--toploc-verification-topk is for fingerprints; give --toploc-verification too.")
        return self


class ServeResult(BaseModel):
    url: str


def serve(options: ServeOptions, on_ready: Callable[[str], object] | None = None) -> ServeResult:
    """Answer over HTTP until Ctrl-C. Or, given `on_ready`, call it with the URL, and serve until it returns."""
    from trimtab.commands._serve import run

    return run(options, on_ready)
