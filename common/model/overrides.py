"""Changes how one module of the model behaves, for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn


@contextlib.contextmanager
def overridden(module: nn.Module, **attributes: Any) -> Iterator[None]:
    """A hook would not do, since it cannot keep a module's own `forward` from running."""
    own = vars(module)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
