"""The compiled core. api.h declares what `lib` holds."""

from trimtab.engine import _core  # type: ignore[attr-defined]

ffi = _core.ffi
lib = _core.lib
LIBRARY: str = _core.__file__
