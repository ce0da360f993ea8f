# A GPT of 1.3 billion parameters for one node of 8 GPUs, with FP8 weights. It trains on 26 billion tokens.
#   fp8-distopt plan --config examples/nemo/gpt_1p3b.yaml
#   fp8-distopt train --config examples/nemo/gpt_1p3b.yaml --out runs/1p3b corpus=/data/corpus_text_document

# The common prefix of a .bin and an .idx file, made with GPT-2's tokenizer.
corpus: ???

trainer:
  num_nodes: 1
  devices: 8
  accelerator: gpu
  precision: bf16
  max_steps: 25000
  val_check_interval: 1000
  limit_val_batches: 8
  gradient_clip_val: 1.0

exp_manager:
  resume_if_exists: true
  checkpoint_callback_params:
    every_n_train_steps: 500
    save_top_k: 3

model:
  global_batch_size: 512
  micro_batch_size: 4
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  seed: 1

  num_layers: 24
  hidden_size: 2048
  ffn_hidden_size: ${multiply:4, ${.hidden_size}}
  num_attention_heads: 16
  encoder_seq_length: 2048
  override_vocab_size: 50304  # fixed, so that a run resumes at any tensor-parallel size
  init_method_std: 0.014
  hidden_dropout: 0.0
  attention_dropout: 0.0
  cross_entropy_loss_fusion: true

  megatron_amp_O2: true
  fp8: true
  fp8_params: true
  fp8_hybrid: true
  fp8_recipe: tensorwise

  tokenizer:
    library: megatron
    type: GPT2BPETokenizer

  data:
    data_prefix: ["${corpus}"]
    splits_string: "995,5,0"
    seq_length: ${model.encoder_seq_length}

  optim:
    name: distributed_fused_adam
    lr: 2e-4
    betas: [0.9, 0.95]
    weight_decay: 0.1
    overlap_grad_sync: true
    overlap_param_sync: true
    sched:
      name: CosineAnnealing
      warmup_steps: 400
      min_lr: 2e-5

# Settings of fp8_distopt. NeMo does not read this section.
fp8_distopt:
  precision: balanced
