"""`python -m gsvgd_jax`: the `gsvgd` command."""

import sys

from ._edges.command import main

sys.exit(main())
