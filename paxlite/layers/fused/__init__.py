"""The accelerators' own attention kernels. `layers/kernels.py` chooses among them."""
