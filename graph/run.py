"""`python -m graph.run`, the same as `flopsmith run`."""

import sys

from flopsmith.cli.app import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
