"""Queries that load a registry's status, jobs and results as data for the terminal, web app and exports."""
