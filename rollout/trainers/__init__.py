"""Bridges to training libraries. Import the one you use: `trl`, `gym` or `sb3`."""
