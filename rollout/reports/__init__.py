"""Reports on run directories: scores, comparisons, an HTML page, a viewer and exports."""
