"""Records a real call, translates it into a graph, and runs that for as long as its guards hold."""
