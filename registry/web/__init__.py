"""The read-only web app that `sealbook ui` serves."""
