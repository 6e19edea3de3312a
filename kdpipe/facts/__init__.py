"""The values that pass between planning, tasks and reports. None needs torch or NumPy."""
