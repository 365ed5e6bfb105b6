"""`python -m cleanrl.tools` is the `cleanrl` command."""

import sys

from cleanrl.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
