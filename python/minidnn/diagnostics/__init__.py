"""What a network costs, and whether the kernels can be trusted."""
