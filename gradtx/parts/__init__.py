"""What an optimizer may do when ZeRO, FSDP or DeepSpeed gives it only a part of a model."""
