"""The fixed-point view of inference: the backward difference equation, the map N, and its layers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
