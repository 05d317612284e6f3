"""What a run was made from, and where it is kept."""
