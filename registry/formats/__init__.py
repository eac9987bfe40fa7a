"""The file formats and hash definitions that stored hashes depend on.

An existing format never changes, since that would invalidate those hashes. A new version is added instead.
"""
