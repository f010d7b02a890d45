"""Forward and backward data as a matrix product, implicit or explicit."""
