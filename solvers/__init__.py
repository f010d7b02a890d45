"""The built-in plug-ins: every kernel and every hardware rule.

Each family is a module with `open_target(request)` and `SOLVERS`, imported only when a handle asks for it.
"""

# Family module -> (pattern of the target names that it opens, examples for error messages).
MIOPEN_PY_FAMILIES = {
    "cpu": (r"cpu", "cpu"),
    "gpu": (r"gpu(:\d+)?", "gpu, gpu:1"),
    "rocm": (
        r"gfx.*|(amd|instinct|radeon|ryzen|mi|rx|pro|ai|[wrv]\d|\d{3,4}[ms ]?).*",
        "gfx942, gfx90a:110, gfx1100@7.2, MI300X, 'RX 7900 XTX'",
    ),
}
