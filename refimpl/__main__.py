"""`python -m refimpl` is the `kvflash` command."""

import sys

from refimpl.app.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
