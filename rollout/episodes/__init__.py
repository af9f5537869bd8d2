"""Playing episodes: the loop, scoring, runners, groups and feeding."""
