"""`compile_generation`. docs/architecture.md follows one call through these files."""
