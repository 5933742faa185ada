"""Put PyTorch models on NXP's embedded NPUs, and check them on the host."""
