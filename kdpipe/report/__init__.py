"""Metrics, the verdict and the HTML page."""
