"""The JavaScript and CSS of the workspace, the interactive table of runs with charts of their metrics."""
