"""The fixes that users apply: ``accelerate`` with its kernels, and the sampler.

This is the only package that changes a user's model, and only when asked. It works without a profile.
"""
