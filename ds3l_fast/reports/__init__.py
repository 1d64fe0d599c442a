"""The terminal summary, the HTML report, charts and tables."""
