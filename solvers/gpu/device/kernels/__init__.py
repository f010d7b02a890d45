"""The kernels that the runtime itself launches."""
