"""Work spread over Ray actors. Ray itself is imported only when a cluster is opened.

`connection` starts or joins Ray, a `Worker` is what runs in an actor, and `Actors` is our end of
them. `runners` and `loads` each cut one kind of work into `shares`.
"""
