# The compiled core. core/api.h declares what `lib` holds.
from typing import Any

ffi: Any
lib: Any
