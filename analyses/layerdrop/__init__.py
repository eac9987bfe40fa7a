"""Pure array functions for the layerdrop study, which deletes residual branches from trained networks.

The stages that call these functions are in the subpackage `stages`.
"""
