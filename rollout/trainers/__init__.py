"""Bridges to training libraries. Import one: `trl`, `verl`, `tinker`, `gym` or `sb3`."""
