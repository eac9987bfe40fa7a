"""Export of a registry's data for other tools."""
