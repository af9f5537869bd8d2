"""Runs and sweeps: how they are planned, driven, stored and resumed."""
