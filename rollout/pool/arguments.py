"""The former home of these names, until the last module imports them from `options`."""

from ..options import Options as Options
from ..options import require_counts as require_counts
