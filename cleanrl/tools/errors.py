"""How a tool reports a mistake that its user can mend."""


class BadInput(Exception):
    """Printed as one line, with exit status 2. The message names the cause and the mend."""
