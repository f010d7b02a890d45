"""Training through `torch.compile`: Inductor compiles the graph, with our operators in it."""
