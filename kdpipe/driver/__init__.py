"""Carries out a command: plans its runs, has the engine build them, and delivers their outputs."""
