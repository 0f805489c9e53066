"""`tandem bench`."""
