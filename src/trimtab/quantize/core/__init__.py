"""The quantizer's compiled inner loop. api.h declares what `lib` holds."""

from trimtab.quantize import _core  # type: ignore[attr-defined]

ffi = _core.ffi
lib = _core.lib
