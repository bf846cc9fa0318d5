"""Recordings: layers' real tensors, stored to be inspected and replayed elsewhere. See docs/recordings.md."""
