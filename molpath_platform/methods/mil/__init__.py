"""Multiple-instance learning: one trainer for any `nn.Module` head. See `method.MilMethod`."""
