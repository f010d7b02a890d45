"""The picks for a whole workload, with what to look at first: as text, as a page and as a script."""
