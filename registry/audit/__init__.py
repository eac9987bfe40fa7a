"""The audit, which verifies stored data by recomputing it, and the tracing of a result's provenance."""
