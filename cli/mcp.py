"""`flopsmith mcp`."""

from importlib.util import find_spec

from flopsmith.cli.command import Command, command
from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.store.settings import OF_THE_JUDGE, Settings

_NO_EXTRA = "flopsmith mcp needs the mcp package, 2.4 or later: pip install 'flopsmith[mcp]'."


@command(*OF_THE_JUDGE, has_json=False)
def mcp(cli: Command) -> None:
    """Serve check, profile, tune and export to a coding agent, over MCP on stdio."""
    if not (find_spec("mcp") and find_spec("mcp.server.mcpserver")):
        raise EnvironmentFault(_NO_EXTRA)
    from flopsmith.cli.mcp_server import serve

    serve(Settings.of(cli.given), cli.judges)
