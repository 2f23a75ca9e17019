"""What a plugin subclasses and receives."""
