"""The one place where tests reach into an optimizer's engine."""


def components(optimizer):
    return optimizer._engine._components


def buckets(optimizer):
    return components(optimizer).buffer.buckets
