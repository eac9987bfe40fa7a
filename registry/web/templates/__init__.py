"""The Jinja templates of the web app's screens."""
