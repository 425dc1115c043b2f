"""`compare`: what the backend's rewrites cost a model, on the user's own input."""
