"""Compressed, crash-safe rollout datasets that read fast into torch.

Names load on first use, so importing the package, converting and writing do not import torch.
"""

import lazy_loader

from rolloutstore import checkpoints

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
checkpoints.allow_in_torch_load()
