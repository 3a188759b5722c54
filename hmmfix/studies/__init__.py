"""The probes applied to models: a transformer, or the layers of N on an HMM."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
