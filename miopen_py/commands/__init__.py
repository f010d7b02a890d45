"""Command buffers: lists of calls that are recorded once and replayed, after XLA's."""
