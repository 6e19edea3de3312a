"""Turns a spec into a graph of keyed stages, and builds that graph in a store."""
