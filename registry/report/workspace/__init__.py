"""The workspace: an interactive table of runs with charts of their metrics, in the report and the web app."""
