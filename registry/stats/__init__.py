"""Statistical functions without side effects, so that the audit can recompute what they returned."""
