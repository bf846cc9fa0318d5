"""Notebooks as offline HTML pages and PDFs.

It shows what a notebook has stored, runs none of the scripts in it, and needs no torch.
"""
