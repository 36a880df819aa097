"""From logits to traces. It needs only torch, numpy and safetensors, and the library it adapts."""
