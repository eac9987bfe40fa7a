"""Export, verification and import of a whole registry as one ZIP file."""
