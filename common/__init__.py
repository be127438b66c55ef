"""What the training scripts share: moving data, tensors and files.

The names in each package's `__all__`, and `common.ema.Ema`, are stable across releases. See docs/design.md.
"""

import os

# Keeps the import paths of earlier releases, such as `common.batches`, working.
__path__.append(os.path.join(os.path.dirname(__file__), "_compat"))
