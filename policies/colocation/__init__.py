"""Planning how several networks share one board: estimating their throughput, and searching for the best mapping."""
