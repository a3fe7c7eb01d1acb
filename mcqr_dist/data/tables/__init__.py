"""Tables of any kind, read a batch at a time as numbers and labels."""
