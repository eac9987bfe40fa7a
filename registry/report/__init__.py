"""A study's report as one self-contained HTML page, and its figures as image files."""
