"""Refusals are read by the model that wrote the edit, so each says how to mend it."""

FORMAT = """\
Write each change in this format, as a SEARCH/REPLACE block with every marker on its own line:
<<<<<<< SEARCH
lines copied from the current file
=======
the lines that take their place
>>>>>>> REPLACE
Or send the whole file, imports included, in one ```python fence."""


class EditRefused(Exception):
    """Nothing was applied."""


class NoChange(EditRefused):
    """The reply holds no edit, or one that leaves the code as it is."""
