# A GPT-2-like job, in the style of the files that NeMo's launcher reads.
defaults:
  - _self_
  - optional tp_overlap@model.ub_tp_comm_overlap_cfg: not_on_this_machine

hydra:
  searchpath: [pkg://no_such_package.conf]

run:
  name: habits
  results_dir: ${base_results_dir}/${.name}

trainer:
  num_nodes: 4
  devices: 8
  accelerator: gpu
  precision: bf16-mixed
  logger: False
  max_steps: 1000
  max_time: "01:02:03:04"
  val_check_interval: 250
  limit_val_batches: 2
  gradient_clip_val: 0.5

exp_manager:
  explicit_log_dir: ${training.run.results_dir}/logs
  checkpoint_callback_params:
    save_top_k: 2
    model_parallel_size: ${multiply:${training.model.tensor_model_parallel_size}, 2}

model:
  global_batch_size: 64
  micro_batch_size: 2
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  num_layers: ${sum:5,-1}
  hidden_size: 256
  ffn_hidden_size: ${multiply:4, ${.hidden_size}}
  num_attention_heads: 8
  encoder_seq_length: 128
  layernorm_epsilon: 1e-6
  megatron_amp_O2: True
  fp8: False
  fp8_hybrid: True
  fp8_amax_history_len: 32
  fp8_amax_compute_algo: max
  tokenizer:
    library: 'megatron'
    type: 'GPT2BPETokenizer'
    vocab_file: ${data_dir}/vocab.json
    merge_file: ${data_dir}/merges.txt
  data:
    seq_length: ${training.model.encoder_seq_length}
    splits_string: 8,2,0
    data_prefix:
      - .25
      - ${data_dir}/first
      - .75
      - ${data_dir}/second
  optim:
    name: mcore_distributed_optim
    lr: 2e-4
    weight_decay: 0.05
    betas:
    - 0.8
    - 0.9
    sched:
      name: CosineAnnealing
      warmup_steps: 10
      constant_steps: 100
      min_lr: 2e-5
