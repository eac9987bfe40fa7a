"""The frozen dataclasses and enums that the other layers pass around."""
