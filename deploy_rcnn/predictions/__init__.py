"""What `predict` reads, and the files that it writes."""
