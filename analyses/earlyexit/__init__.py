"""Analyses of the early-exit study, in which a toxicity classifier may stop before its last block.

A head is a classifier on a block's hidden state. A gate is a rule that decides after which block a message
exits. REVIEW is a rule that abstains from low-confidence predictions. A candidate is a rule with one setting
of its thresholds, and a sweep is the decisions of all candidates on one split. The modules select among the
candidates and measure the selected ones.
"""
