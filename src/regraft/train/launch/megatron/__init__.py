"""The Megatron-LM launcher, for mixtures of experts in the style of DeepSeek-V3."""
