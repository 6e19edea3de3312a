"""What every planner is given, and what it gives back. None of it needs torch."""
