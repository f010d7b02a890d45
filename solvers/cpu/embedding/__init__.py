"""Table-batched embeddings: pooling, and the backward pass fused with its optimiser."""
