"""Reading, editing and running torch.fx graphs, in ATen and edge form alike."""
