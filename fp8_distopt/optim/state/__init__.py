"""Optimizer state on its way out of the shards and back in: state dicts, restoring and regrouping."""
