"""What every written result shares: the HTML frame, SVG charts and spreadsheet-safe CSV."""
