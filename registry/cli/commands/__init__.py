"""The commands. Each parses its arguments, calls one function and renders the result."""
