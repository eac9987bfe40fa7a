"""The built-in studies: each TOML file here is one, found through an entry point."""
