"""Playing episodes.

`loop` plays one and `scoring` scores it. A `Runner` gives the loop a session, a `Scheduler` plays
many side by side, and `collect` and the feeders hand them over in groups.
"""
