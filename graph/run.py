"""`python -m graph.run`, the same as `flopsmith run`."""

import sys
from importlib.util import find_spec

from flopsmith import EnvironmentFault

if __name__ == "__main__":
    # In a checkout, any Python gets this far.
    if not (find_spec("langgraph") and find_spec("libcst") and find_spec("typer")):
        remedy = "Run `make run` once, then `source .venv/bin/activate`."
        print(f"error: {sys.executable} lacks flopsmith's packages. {remedy}", file=sys.stderr)
        sys.exit(EnvironmentFault.exit_code)

    from flopsmith.cli.app import main

    main(["run", *sys.argv[1:]])
