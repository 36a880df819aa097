"""Language models: a runner for one in this process, and a client for one behind a server."""
