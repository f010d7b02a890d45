"""Table-batched embeddings, after FBGEMM: the problem, its key, its reference and its bounds checks."""
