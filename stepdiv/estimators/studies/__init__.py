"""What `stepdiv study` measures: from the examples in a file to a table."""
