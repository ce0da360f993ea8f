"""`init_fn` and `init_from`: giving values to a model on the meta device, without ever holding all of it.

Start with `initial_values.py`.
"""
