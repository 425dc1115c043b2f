"""What every other folder may import."""
