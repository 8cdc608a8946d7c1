# A mixture of experts in the style of DeepSeek-V3, from scratch, with Megatron-LM on eight GPUs.
# Any key under `megatron` can be overridden by a variable of its name in capitals: LR=1e-3 regraft train ...
output_dir: ../runs/megatron
train:
  launcher: megatron
  script: ../Megatron-LM/pretrain_gpt.py  # Your checkout. train.venv names its environment.
  device: gpu
  processes: 8
  master_addr: localhost
  master_port: 6000
  megatron:
    data_path: ../data
    tokenizer_type: hf_tokenizer_yulan_mini
    train_tokens: 1_000_000_000
    save_tokens: 1_000_000_000
    seq_len: 8192
    global_batch_size: 4096
    lr: 2e-3
    min_lr: 3.0e-5
    num_experts: 16
    moe_topk: 2
    ep_size: 4
