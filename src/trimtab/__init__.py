"""Shrink an open LLM to your own work, measure what it kept, and run it.

`__init__.pyi` lists the public interface. Only a function that needs torch imports it, when it is called.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
