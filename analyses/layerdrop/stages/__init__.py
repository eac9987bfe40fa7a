"""The layerdrop study's stages, which read stored outcomes, analyse them, and record policies and results.

A state is one checkpoint of a trained network. It is identified by its arm (training method), its seed and
its endpoint ("selected" by validation loss, or "final"). H1 to H5 are the study's hypotheses.
"""
