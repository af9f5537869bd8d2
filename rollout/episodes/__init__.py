"""Playing and scoring episodes.

`loop` plays one episode and `scoring` scores it. A `Runner` gives the loop a session, and a
`Scheduler` plays many side by side. `tally`, `figures` and `doubts` sum up the finished ones.
"""
