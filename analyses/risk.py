"""Functions that select a policy with a statistical bound on its error rate. See docs/certificates.md."""

from registry.stats.risk import certify, examples_needed, harm_p_value, net_bound

__all__ = ["certify", "examples_needed", "harm_p_value", "net_bound"]
