"""The errors that a user can act on."""


class UserError(Exception):
    """Bad input or settings. The message names the cause, and commands print it without a traceback."""
