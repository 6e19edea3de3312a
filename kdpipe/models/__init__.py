"""Builds networks from their names, loads weights and taps layers."""
