"""Each fuzzer is a context that yields a function, which plays one case from a `Random`.

The function returns the name of what came out, and raises if that is an untyped error.
"""

from . import apis, frames, host, models, tasks, wire

FUZZERS = {
    "frames": frames.fuzzer,
    "the host's frames": host.fuzzer,
    "openapi.json": wire.description_fuzzer,
    "replies under a Wire": wire.reply_fuzzer,
    "model replies": models.fuzzer,
    "replies of Responses": apis.reply_fuzzer,
    "an agent's requests": apis.request_fuzzer,
    "task files": tasks.fuzzer,
}
