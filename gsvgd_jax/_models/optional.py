"""The packages that only some users need."""

import importlib
from typing import Any


def optional(name: str) -> Any:
    """The module `name`, which the extra of the same name installs."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        message = f"This needs {name}. Install it with: pip install 'gsvgd_jax[{name}]'"
        raise ModuleNotFoundError(message, name=name) from None
