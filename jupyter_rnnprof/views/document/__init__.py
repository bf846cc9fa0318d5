"""The blocks that panels are made of, their stored form, and their two hosts: a widget and a page.

It knows nothing of profiles. The viewer in labextension/ draws what it describes.
"""
