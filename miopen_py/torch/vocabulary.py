"""The PyTorch functions that a trace understands, by name.

All are pure, give shapes that do not depend on the data, are safe on uninitialised memory, and can be
captured in a CUDA graph. Anything else ends a trace.
"""

# These read a tensor's description, not its contents.
SIZE_QUERIES = frozenset("shape size numel nelement is_contiguous stride __len__".split())
QUERIES = SIZE_QUERIES | frozenset(
    "dim ndim ndimension dtype device is_cuda is_cpu is_floating_point is_complex layout is_nested "
    "is_sparse is_quantized is_meta element_size".split()
)

# A result is like the first argument, so tracing need not compute it.
ELEMENTWISE = frozenset(
    "relu relu6 hardtanh leaky_relu elu selu celu gelu silu mish sigmoid hardsigmoid hardswish tanh".split()
)

# Identities in eval mode.
DROPOUTS = frozenset("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout".split())

MAX_POOLS = frozenset("max_pool1d max_pool2d max_pool3d".split())

FACTORIES = frozenset("zeros ones full arange linspace tensor".split())

COMPUTED = frozenset(
    """
    abs add sub mul div neg pow sqrt rsqrt exp log square clamp clip clamp_min clamp_max maximum minimum
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__ __pow__ __neg__
    prelu glu softmax log_softmax mean sum amax amin var std var_mean std_mean norm normalize _weight_norm
    linalg_vector_norm sin cos erf reciprocal
    softplus linear group_norm layer_norm rms_norm batch_norm
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    interpolate pad pixel_shuffle pixel_unshuffle channel_shuffle flip roll repeat
    cat concat concatenate stack chunk split unbind narrow __getitem__
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim expand
    expand_as contiguous clone detach to type_as float half bfloat16
    zeros_like ones_like full_like
    """.split()
)

# These only read a description, unless the layout forces a copy.
VIEWS = frozenset("view reshape flatten squeeze unsqueeze".split())

# A replay may hold a tensor in another layout, where a view would fail; nothing writes through one.
RESHAPES = {"view": "reshape", "view_as": "reshape_as"}
