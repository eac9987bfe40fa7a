"""The training code that the layerdrop and halfdrop studies share."""
