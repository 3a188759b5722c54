"""Probes of layered models. They read hidden states `[sequences, positions, layers, channels]`, or text."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
