"""Shows inside which of Megatron's layers a forward pass waits for all-gathers. It patches for good."""

from megatron.core.ssm.mamba_layer import MambaLayer
from megatron.core.transformer.transformer_layer import TransformerLayer

from fp8_distopt.optim.weights.param_sync import ParamSync


def watch():
    """Return a dict by layer number: whether a gather ended inside it, in its latest training iteration."""
    waited, running, seen = {}, [], set()
    complete, schedule = ParamSync._complete, ParamSync.schedule_gather

    def noting_complete(sync, bucket):
        waited.update(dict.fromkeys(running, True))
        complete(sync, bucket)

    def noting_schedule(sync, bucket):
        seen.clear()
        schedule(sync, bucket)

    for kind in (TransformerLayer, MambaLayer):

        def noting_call(layer, *args, _call=kind.__call__, **kwargs):
            if not layer.training:
                return _call(layer, *args, **kwargs)
            if (number := layer.layer_number) not in seen:
                waited[number] = False
            seen.add(number)
            running.append(number)
            try:
                return _call(layer, *args, **kwargs)
            finally:
                running.pop()

        kind.__call__ = noting_call
    ParamSync._complete, ParamSync.schedule_gather = noting_complete, noting_schedule
    return waited
