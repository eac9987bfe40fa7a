"""The version number of this Sealbook release."""

RELEASE = "0.3.0"
