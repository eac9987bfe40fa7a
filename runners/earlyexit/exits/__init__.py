"""Early-exit classifier heads, and the rules that decide after which decoder block to stop."""
