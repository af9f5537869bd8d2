"""Turns seeds, lists, files and datasets into tasks, which are the arguments of resets."""
