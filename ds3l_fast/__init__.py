"""Safe semi-supervised image classification (DS3L) at the cost of ordinary semi-supervised training."""

import lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the public API. Each name is imported on first use, so that `ds3l --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
