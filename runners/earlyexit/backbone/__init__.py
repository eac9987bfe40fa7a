"""Load and run the pretrained language model, whose weights are never trained here."""
