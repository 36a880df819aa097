"""The language models that estimators ask: one in this process, or one behind a server."""
