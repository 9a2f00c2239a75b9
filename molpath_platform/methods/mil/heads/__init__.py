"""The built-in MIL heads. They import torch, so a method imports its head in `build_head`."""
