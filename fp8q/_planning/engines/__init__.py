"""What each engine can load, and what it needs to be told."""
