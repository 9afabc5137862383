"""What any job needs of its machine: devices, ranks, signals, the terminal, safe writes and keyed randomness."""
