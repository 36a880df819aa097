"""Language models to ask: one in this process, or one behind a server."""
