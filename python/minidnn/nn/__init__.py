"""What a network is made of. An op is one module here, with its layers, its node and its examples.

Importing this package imports them all, which registers each layer under its kind.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
