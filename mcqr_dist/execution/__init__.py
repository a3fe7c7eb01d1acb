"""Running a pure function over partitions and adding the results in a fixed order."""
