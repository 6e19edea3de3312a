"""Reads a source, decodes it once, splits it, and makes augmented views."""
