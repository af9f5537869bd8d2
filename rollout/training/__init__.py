"""What any training loop needs, with no trainer imported: tokens, batching and feeding."""

from .batching import batched
from .feeder import Feeder
from .sync_feeder import SyncFeeder
from .tokens import TokenRecord, flatten

__all__ = ["Feeder", "SyncFeeder", "TokenRecord", "batched", "flatten"]
