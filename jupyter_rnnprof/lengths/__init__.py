"""A data set's sequence lengths, and the batches that each batching policy makes of them.

It is arithmetic on histograms: it knows no model, and needs no torch.
"""
