"""From run directories to scores, comparisons and a page."""
