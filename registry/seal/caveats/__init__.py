"""Computes caveats: qualifications of held-out results, such as leakage from the training data.

A caveat is either a reason, which makes a result exploratory, or a remark, which is only informational.
"""
