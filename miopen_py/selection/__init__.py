"""From a problem to a solution: filters, the find-db, the heuristic, and the explanation of all three."""
