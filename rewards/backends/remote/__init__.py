"""Models behind a server or a hosted API."""
