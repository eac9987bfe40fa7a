"""The scripts and styles of the web app."""
