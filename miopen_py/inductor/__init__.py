"""The `torch.compile` backend. For training, Inductor compiles the graph, with our operators in it."""
