"""The built-in studies' sections of `sealbook report`."""
