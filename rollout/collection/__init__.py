"""Collecting episodes: `Player` plays one, `stream` plays many, and `collect` groups them."""
