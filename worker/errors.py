"""Errors that end a command. They live here because every kind of process raises them."""


class FlopsmithError(Exception):
    """A problem that is not a candidate's. The message names the cause and the remedy."""

    exit_code = 4


class UsageError(FlopsmithError):
    """Bad flags, a bad file or a bad task."""

    exit_code = 2


class EnvironmentFault(FlopsmithError):
    """Something outside flopsmith is missing or broken: an engine, a key, a GPU."""

    exit_code = 4
