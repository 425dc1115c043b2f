"""Plans, builds and launches. It knows of no operator."""
