"""The analysis code of the built-in studies.

It reads stored rows and arrays, records policies and results, and builds the studies' report sections.
"""
