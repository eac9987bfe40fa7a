"""Discovers the CPUs and GPUs of this host, and probes which GPUs a study can use."""
