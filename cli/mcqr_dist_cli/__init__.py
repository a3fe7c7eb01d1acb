"""The `mcqr-dist` command: parse, call the public API, print."""
