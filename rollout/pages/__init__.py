"""Output that reports and load tests share: HTML pages, SVG charts, CSV and number formats."""
