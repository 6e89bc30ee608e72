"""The machines: their accelerators, the cluster of processes, the mesh, and sharding on it."""
