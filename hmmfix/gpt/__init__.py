"""A decoder-only transformer: the model, its training, generation and pretrained GPT-2."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
