"""One rank of Megatron-Bridge's own `pretrain()`, on a small GPT and Bridge's mock data."""

from tests.stack import bridge_imports

bridge_imports.load()

from megatron.bridge.models.gpt_provider import GPTModelProvider  # noqa: E402
from megatron.bridge.peft.lora import LoRA  # noqa: E402
from megatron.bridge.recipes.common import _pretrain_common  # noqa: E402
from megatron.bridge.training import eval as evaluation  # noqa: E402
from megatron.bridge.training import gpt_step, initialize, pretrain, setup, train  # noqa: E402
from megatron.bridge.training.mixed_precision import get_mixed_precision_config  # noqa: E402
from megatron.bridge.training.utils import train_utils  # noqa: E402

from fp8_distopt.integrations.megatron import install  # noqa: E402
from tests.stack import gathers  # noqa: E402
from tests.stack.hardware import nothing, start_without_a_gpu  # noqa: E402

SETTINGS = {
    "tokenizer.tokenizer_type": "NullTokenizer",
    "tokenizer.vocab_size": 128,
    "dataset.seq_length": 32,
    "dataset.split": "90,10,0",
    "dataset.num_workers": 0,
    "dataset.persistent_workers": False,
    "dataset.pin_memory": False,
    "train.train_iters": 6,
    "train.global_batch_size": 8,
    "validation.eval_interval": 4,
    "validation.eval_iters": 1,
    "optimizer.lr": 1e-3,
    "scheduler.lr_warmup_iters": 0,
    "logger.log_interval": 1,
    "logger.log_params_norm": True,
    "logger.tensorboard_dir": None,
    "dist.distributed_backend": "gloo",
    "checkpoint.save": None,
    "checkpoint.load": None,
    "checkpoint.async_save": False,
    "checkpoint.save_rng": False,
    "checkpoint.load_rng": False,
}


def make_recipe(precision, changes):
    recipe = _pretrain_common()
    sizes = {
        "num_layers": 2,
        "hidden_size": 128,
        "num_attention_heads": 4,
        "seq_length": 32,
        "vocab_size": 128,
    }
    unfused = dict.fromkeys(
        ("masked_softmax_fusion", "apply_rope_fusion", "cross_entropy_loss_fusion"), False
    )
    recipe.model = GPTModelProvider(**sizes, **unfused, hidden_dropout=0.0, attention_dropout=0.0)
    recipe.mixed_precision = get_mixed_precision_config(precision)
    recipe.mixed_precision.first_last_layers_bf16 = False
    for path, value in (SETTINGS | changes).items():
        section, name = path.split(".")
        assert hasattr(getattr(recipe, section), name), path
        setattr(getattr(recipe, section), name, value)
    return recipe


def run(side, precision, changes, lora):
    """Return the losses and the norms, keyed by iteration, and whether each layer waited for a gather."""
    setup.initialize_megatron = start_without_a_gpu(initialize)
    setup.set_jit_fusion_options = initialize.compile_helpers = nothing
    train_utils.report_memory = lambda *args, **kwargs: {}
    for module in (train, evaluation):  # this is ModelOpt's, and does nothing without distillation
        module.get_tensor_shapes_adjust_fn_for_distillation = nothing
    recipe, losses, norms = make_recipe(precision, changes), {}, {}
    recipe.peft = LoRA(dim=16, alpha=16) if lora else None

    def train_step(
        forward, batches, model, optimizer, scheduler, state, *args, step=train.train_step, **kwargs
    ):
        result = step(forward, batches, model, optimizer, scheduler, state, *args, **kwargs)
        iteration = state.train_state.step + 1
        losses[iteration], norms[iteration] = result[0]["lm loss"].item(), float(result[5])
        return result

    train.train_step = train_step
    if side == "ours":
        install(kernels="torch")
    waited = gathers.watch()
    pretrain.pretrain(recipe, gpt_step.forward_step)
    return losses, norms, list(waited.values())
