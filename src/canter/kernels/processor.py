"""Which ways to multiply matrices pay on this processor. Only AMD's have been measured."""

import torch

_cpu = torch.cpu.get_capabilities()

LANES = 16 if _cpu.get("avx512_f") else 8  # floats in a vector
TILES_PAY = bool(_cpu.get("avx2")) and "intel" not in str(_cpu.get("cpu_name", "intel")).lower()
# torch's BLAS on x86 is Intel's, which leaves AVX-512 unused on other makers' processors.
ONEDNN_PAYS = TILES_PAY and LANES == 16 and torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
