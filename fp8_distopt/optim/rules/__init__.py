"""The arithmetic of the update. A new optimizer is one more `UpdateRule` here, beside `adamw.py`."""
