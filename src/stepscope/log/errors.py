"""The one exception that stands for a user's mistake or a bad input."""


class StepscopeError(Exception):
    """Its message names the cause and the way out, and is shown without a traceback."""
