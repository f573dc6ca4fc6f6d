"""What `train` and `finetune` do: turn overrides and logs into plans, run them, and judge the results."""
