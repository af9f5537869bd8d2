"""What every written result shares: the HTML frame, SVG charts, CSV, and units in words."""
