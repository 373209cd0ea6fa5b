"""`python -m refimpl` is the `kvflash` command."""

import sys

from refimpl.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
