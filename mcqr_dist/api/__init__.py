"""The functions that users call. Each opens the data, runs the layers below and builds a result."""
