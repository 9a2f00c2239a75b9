"""The slide viewer: its HTTP server, and in `frontend/` its page."""
