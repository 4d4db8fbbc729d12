"""Feature extractors shared between families."""
