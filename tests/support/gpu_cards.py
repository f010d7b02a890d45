"""Cards that CI plans and compiles for, made from the properties that PyTorch gives for each."""

from types import SimpleNamespace

from solvers.gpu.device.hardware import Hardware


def _nvidia(name, capability, multiprocessors, megahertz, shared_kb, memory_megahertz, bus_bits, cache_mb):
    properties = SimpleNamespace(
        name=name,
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=multiprocessors,
        warp_size=32,
        clock_rate=megahertz * 1000,
        shared_memory_per_block_optin=shared_kb * 1024,
        memory_clock_rate=memory_megahertz * 1000,
        memory_bus_width=bus_bits,
        L2_cache_size=cache_mb * 2**20,
    )
    return Hardware.of(properties, is_amd=False)


def _amd(name, architecture, multiprocessors, megahertz, warp_size, cache_mb):
    properties = SimpleNamespace(
        name=name,
        gcnArchName=architecture,
        multi_processor_count=multiprocessors,
        warp_size=warp_size,
        clock_rate=megahertz * 1000,
        L2_cache_size=cache_mb * 2**20,
    )
    return Hardware.of(properties, is_amd=True)


CARDS = {
    card.architecture: card
    for card in [
        _nvidia("Tesla T4", 75, 40, 1590, 64, 5001, 256, 4),
        _nvidia("NVIDIA A100-SXM4-80GB", 80, 108, 1410, 163, 1593, 5120, 40),
        _nvidia("NVIDIA GeForce RTX 4090", 89, 128, 2520, 99, 10501, 384, 72),
        _nvidia("NVIDIA B200", 100, 148, 1965, 227, 3996, 7680, 126),
        _nvidia("NVIDIA GeForce RTX 5090", 120, 170, 2407, 99, 14001, 512, 96),
        _amd("AMD Instinct MI300X", "gfx942:sramecc+:xnack-", 304, 2100, 64, 4),
        _amd("AMD Instinct MI355X", "gfx950:sramecc+:xnack-", 256, 2400, 64, 4),
        _amd("AMD Radeon RX 7900 XTX", "gfx1100", 48, 2500, 32, 6),
        _amd("AMD Radeon RX 9070 XT", "gfx1201", 32, 2970, 32, 8),
    ]
}
