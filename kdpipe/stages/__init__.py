"""Declares the stages and plans them, one file for each part of the graph. Nothing here imports torch."""
