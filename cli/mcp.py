"""`flopsmith mcp`."""

from importlib.util import find_spec

from flopsmith.cli import options
from flopsmith.cli.output import command
from flopsmith.protocol.errors import EnvironmentFault

_NO_EXTRA = "flopsmith mcp needs the mcp package, 2.4 or later: pip install 'flopsmith[mcp]'."


def mcp(
    target: options.Target = None,
    sandbox: options.Sandbox = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
) -> None:
    """Serve check, profile and tune to a coding agent, over MCP on stdio."""
    with command(as_json=False):
        if not (find_spec("mcp") and find_spec("mcp.server.mcpserver")):
            raise EnvironmentFault(_NO_EXTRA)
        from flopsmith.cli.serving.server import serve
        from flopsmith.store.settings import Settings

        given = {"target": target, "sandbox": sandbox, "python": python, "timeout": timeout}
        serve(Settings.of(given))
