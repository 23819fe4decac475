"""What partitioning a graph saves, and what it costs."""
