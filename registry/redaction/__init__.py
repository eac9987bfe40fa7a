"""Detects secrets. A `SecretScanner` searches everything before it is recorded, shown or exported."""
